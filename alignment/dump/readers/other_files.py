"""The files of a directory that hold nothing to compare: which are harmless, and which could hide a difference."""

from __future__ import annotations

import re
from pathlib import Path

from alignment.dump.readers.text import NUMBER, natural_order, text_head_of
from alignment.errors import AlignError

_SETTINGS = re.compile(
    r"(.*[._-])?(config|configuration|args|arguments)(_[\w-]+)?\.(json|txt)|training_args\.bin|rng_state(_\d+)?\.pth"
    r"|(tokenizer|vocab|merges|spiece|sentencepiece\.bpe)\.(json|txt|model|bpe)|.*\.index\.json"
    r"|(special_tokens_map|added_tokens|chat_template|job|wandb-metadata)\.json"
    r"|(readme|licen[cs]e|notice|notes|requirements)(\.txt)?|thumbs\.db|desktop\.ini"
    r"|latest(_checkpointed_iteration\.txt)?|checkpoint_done|saved_signal_\d+"
    r"|(?!.*(loss|metric|result)).*\.(yaml|yml|toml|ini|cfg)"
    r"|.*\.(md|rst|py|pyc|ipynb|sh|sbatch|slurm|jinja|tiktoken|lock|pid|html|pdf|png|jpe?g|svg)",
    re.IGNORECASE,
)
_REPEATS_THE_LOG = re.compile(r"vdlrecords\..*")
_KEYS_AND_VALUES = re.compile(r".*(\.(yaml|yml|toml|ini|cfg)|(config|args|arguments).*\.(json|txt))", re.IGNORECASE)
_A_NAN = re.compile(r"(?:[:=\[,]|^\s*-?)[ \t]*[-+]?\.?nan[ \t]*(?:[,\]}#]|\r?$)", re.IGNORECASE | re.MULTILINE)
_A_RESULT = re.compile(
    r"(?<![\w.-])(?:(?:eval|val|valid|validation|test|train|final|lm)[_/ ])?(?:loss|ppl|perplexity|grad_norm)"
    r"['\"]?[ \t]*[:=][ \t]*[-+]?(?:\d+\.\d|\.?inf)",
    re.IGNORECASE,
)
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


def has_nan(settings: Path) -> bool:
    return bool(_A_NAN.search(_keys_and_values(settings)))


def holds_results(settings: Path) -> bool:
    """Whether a file that is named like settings has a loss in it, or mostly bare numbers."""
    text = _keys_and_values(settings)
    return bool(_A_RESULT.search(text)) or (settings.suffix == ".txt" and _mostly_numbers(text))


def _keys_and_values(file: Path) -> str:
    return text_head_of(file) if _KEYS_AND_VALUES.fullmatch(file.name) and file.is_file() else ""


def _mostly_numbers(text: str) -> bool:
    lines = [line for line in text[:4096].splitlines() if line.strip()]
    return sum(bool(_ONLY_NUMBERS.match(line)) for line in lines) > len(lines) / 2


def is_log(file: Path) -> bool:
    return bool(_LOG.fullmatch(file.name) or "tfevents" in file.name) and not _REPEATS_THE_LOG.fullmatch(file.name)


def repeats_the_log(file: Path) -> bool:
    """VisualDL's records. Beside losses that were read, these add nothing."""
    return bool(_REPEATS_THE_LOG.fullmatch(file.name))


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
    of_a_rank = _OF_A_RANK.search(file.name)
    losses = [match for match in _A_LOSS.finditer(tail) if not (of_a_rank and match[1])]  # not its setting scale_loss
    if losses or _mostly_numbers(text_head_of(file)):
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
