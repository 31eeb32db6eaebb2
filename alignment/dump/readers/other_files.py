"""The files of a directory that hold nothing to compare: which are harmless, and which could hide a difference."""

from __future__ import annotations

import re
from pathlib import Path

from alignment.dump.readers.text import NUMBER, natural_order, text_head_of
from alignment.errors import AlignError

_SETTINGS = re.compile(
    r"(.*[._-])?(config|configuration|args|arguments)(_[\w-]+)?\.(json|bin|txt)|rng_state(_\d+)?\.pth"
    r"|(tokenizer|vocab|merges|spiece|sentencepiece\.bpe)\.(json|txt|model|bpe)|.*\.index\.json"
    r"|(special_tokens_map|added_tokens|chat_template|job|wandb-metadata)\.json"
    r"|(readme|licen[cs]e|notice|notes|requirements)(\.txt)?|thumbs\.db|desktop\.ini"
    r"|latest(_checkpointed_iteration\.txt)?|checkpoint_done|saved_signal_\d+"
    r"|(?!.*(loss|metric|result)).*\.(yaml|yml|toml|ini|cfg)"
    r"|.*\.(md|rst|py|pyc|ipynb|sh|sbatch|slurm|jinja|tiktoken|lock|pid|html|pdf|png|jpe?g|svg)",
    re.IGNORECASE,
)
_REPEATS_THE_LOG = re.compile(r"(all|train|eval)_results\.json|vdlrecords\..*")
_ATTEMPT = re.compile(r"(?:attempt|run|try|job)[_-]?(\d+)|v(\d+)-.*")
_LOG = re.compile(
    r"(worker|backup_env|end)log\..+|.*\.(log|out|err)(\.\d+)?|std(out|err)(\.txt)?|.*log(s|_.*)?\.txt", re.I
)
_OF_A_RANK = re.compile(r"worker|rank|node|std(out|err)|\.err$", re.IGNORECASE)
_CRASH = re.compile(
    r"Traceback \(most recent call last\)|[Oo]ut of memory|Segmentation fault|core dumped|\bKilled\b|\bCANCELLED\b"
    r"|(?:srun|slurmstepd\S*): error|\bFatalError\b|\bSIG(?:KILL|TERM|SEGV|ABRT|BUS)\b|[Ee]xit ?code\W{1,8}[1-9]"
)
_LAST_WORDS = re.compile(r"\w(?:Error|Exception):|\bKeyboardInterrupt\b|\b(?:FAILED|FATAL|Aborted|Terminated)\b")
_A_LOSS = re.compile(rf"(_?)loss['\"]?\s*(?:[:=]\s*['\"]?|\s)(?=[-+]?\d+\.\d|nan|inf){NUMBER}\b", re.IGNORECASE)
_ONLY_NUMBERS = re.compile(r"(?=.*(?:\d|nan))[-+.,;\s\[\]\deEnaif]+$")
_LATER_SECONDS = 600  # longer than the ranks of one run take to stop, or a folder takes to be copied


def files_under(folder: Path) -> tuple[list[Path], list[Path]]:
    """The files, and the hidden folders, which are not entered. A folder that cannot be listed is an error."""
    found, hidden = [], []

    def refuse(error: OSError) -> None:
        raise AlignError(f"{error.filename}: {error.strerror}")

    for parent, folders, names in folder.walk(on_error=refuse, follow_symlinks=True):
        above = {path.resolve() for path in (parent, *parent.parents)}
        hidden += [parent / name for name in folders if name[0] == "."]
        folders[:] = [name for name in folders if name[0] != "." and (parent / name).resolve() not in above]
        found += [parent / name for name in names]
    return sorted(found, key=natural_order), sorted(hidden)


def is_settings(file: Path) -> bool:
    """Settings, tokenizers, code and documents. These are inputs of a run or for people, and not its results."""
    return bool(_SETTINGS.fullmatch(file.name))


def is_log(file: Path) -> bool:
    return bool(_LOG.fullmatch(file.name) or "tfevents" in file.name) and not _REPEATS_THE_LOG.fullmatch(file.name)


def repeats_the_log(file: Path) -> bool:
    """A trainer's summary or VisualDL's records. Beside losses that were read, these add nothing."""
    return bool(_REPEATS_THE_LOG.fullmatch(file.name)) and not re.search(r":\s*(NaN|-?Infinity)", text_head_of(file))


def _attempt(file: Path) -> list[int]:
    return [int(match[1] or match[2]) for part in file.parent.parts if (match := _ATTEMPT.fullmatch(part))]


def crash_in(tail: str) -> str | None:
    """The line that shows that a log ends in a crash."""
    lines = [line.strip() for line in tail.splitlines() if line.strip()]
    last = next((line for line in reversed(lines[-5:]) if _LAST_WORDS.search(line)), None)
    found = last or next((line for line in lines if _CRASH.search(line)), None)
    return found and found[:120]


def doubt_about_log(file: Path, tail: str, read: list[Path]) -> str | None:
    """Why a log in which no record was found could matter. Most are the logs of ranks that print no loss."""
    if crash := crash_in(tail):
        return f"it ends in a crash ({crash!r})"
    lines = [line for line in text_head_of(file)[:4096].splitlines() if line.strip()]
    of_a_rank = _OF_A_RANK.search(file.name)
    losses = [match for match in _A_LOSS.finditer(tail) if not (of_a_rank and match[1])]  # not its setting scale_loss
    if losses or sum(bool(_ONLY_NUMBERS.match(line)) for line in lines) > len(lines) / 2:
        return "it holds numbers in a form that align does not read"
    if not read:
        return None
    siblings = [other for other in read if re.sub(r"\d+", "", other.name) == re.sub(r"\d+", "", file.name)]
    numbered_later = siblings and natural_order(file) > max(map(natural_order, siblings))
    written_later = file.stat().st_mtime > max(other.stat().st_mtime for other in read) + _LATER_SECONDS
    later = (numbered_later or written_later) and not of_a_rank
    if later or _attempt(file) > max(map(_attempt, read)):
        return "it has no loss, and seems to be from a later attempt than the files that have"
    return None
