"""PaDiff's dumps: `step_N/rank_R/report.json`, a tree of layers whose tensors lie in .npy files beside it.

`step_0` is step 1. Layers pair by route: `#2` marks a second call, and `:1` a second output.
"""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from alignment.dump.keys import Key
from alignment.dump.model import Dump, LeftOut, Tensor
from alignment.dump.readers.npy import read_npy
from alignment.dump.readers.options import ReadOptions, ignore_flag
from alignment.dump.readers.text import natural_order, text_head_of
from alignment.errors import AlignError
from alignment.files import read_json_object, read_text

REPORT = "report.json"
_UNREAD = ("params.json", "weights.json", "grads.json")


def _numbered(folder: Path, word: str) -> list[tuple[int, Path]]:
    """The subfolders `word_N` with their numbers; failing those, the folder itself as number 0."""
    found = [path for path in folder.glob(f"{word}_*") if re.fullmatch(rf"{word}_[0-9]+", path.name) and path.is_dir()]
    return [(int(path.name[len(word) + 1 :]), path) for path in sorted(found, key=natural_order)] or [(0, folder)]


def _reports(path: Path) -> list[tuple[int, int, Path]]:
    """Step, rank and file. PaDiff counts steps from 0."""
    if not path.is_dir():
        return [(1, 0, path)]
    steps = _numbered(path, "step")
    return [(step + 1, rank, inner / REPORT) for step, outer in steps for rank, inner in _numbered(outer, "rank")]


def recognise(path: Path) -> bool:
    heads = (text_head_of(report) for _, _, report in _reports(path) if report.is_file())
    return any(head.startswith("{") and '"tree"' in head for head in heads)


def read(path: Path, options: ReadOptions) -> tuple[Dump, set[Path]]:
    """Also returns every file that is accounted for."""
    dump, parameters = Dump(path, {}, "PaDiff dump", {"evidence": "tensors", "notes": []}), set()
    reports = _reports(path)
    for step, rank, report in reports:
        dump.files.append(report)
        for tensor in _report_tensors(step, rank, report, dump.files):
            if dump.tensors.setdefault(tensor.key, tensor) is not tensor:
                raise AlignError(f"{path}: two arrays are named {tensor.key.name}")
    for name in _UNREAD:
        if lists := [file for _, _, report in reports if (file := report.with_name(name)).is_file()]:
            parameters |= {*lists, *(array for file in lists for array in _listed(file))}
            matters = path.is_dir() and not options.ignores(name)
            text = f"{path}: the parameters in {name}, which each framework lays out in its own way"
            dump.left_out.append(LeftOut(text + f". To leave them out, pass {ignore_flag(name)}" * matters, matters))
    dump.files = list(dict.fromkeys(dump.files))
    return dump, {*dump.files, *parameters}


def _listed(file: Path) -> Iterator[Path]:
    for written in re.findall(r'"([^"]*\.npy)"', read_text(file)):
        with contextlib.suppress(AlignError):
            yield _locate(written, file)


def _report_tensors(step: int, rank: int, report: Path, files: list[Path]) -> list[Tensor]:
    forward: list[Tensor] = []
    backward: list[Tensor] = []
    calls: Counter[str] = Counter()
    try:
        tree = read_json_object(report)["tree"]
        for name, node in _walk(tree if isinstance(tree, list) else [tree], "model"):
            calls[name] += 1
            call = name if calls[name] == 1 else f"{name}#{calls[name]}"
            for field, kind, tensors in (("fwd_outputs", "output", forward), ("bwd_grads", "input_grad", backward)):
                for index, entry in enumerate(node[field]):
                    label = call + (f":{index}" if index else "") + (f".rank{rank}" if rank else "")
                    key = Key(step, None, kind, label)
                    tensors.append(_load(key, entry, node.get("route") or name, report, files))
    except (AttributeError, KeyError, TypeError) as error:
        raise AlignError(f"{report}: not a PaDiff report ({type(error).__name__}: {error})") from None
    if not forward:
        raise AlignError(f"{report}: lists no outputs")
    return forward + backward[::-1]


def _walk(nodes: list[dict[str, Any]], parent: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Layers in the order in which they finish. A route starts with the model's class, which differs between sides."""
    for node in nodes:
        if route := node.get("route"):
            name = "model" + "".join(route.partition(".")[1:])
        else:  # a call of a function, such as paddle.nn.functional.relu
            name = f"{parent}.{node.get('name', 'call').rpartition('.')[2]}"
        yield from _walk(node.get("children", []), name)
        yield name, node


def _load(key: Key, entry: str | dict[str, Any], native: str, report: Path, files: list[Path]) -> Tensor:
    written, dtype = (entry, "") if isinstance(entry, str) else (entry["path"], entry.get("dtype", ""))
    files.append(_locate(written, report))
    (tensor,) = read_npy(files[-1], key.name)
    if not isinstance(tensor, Tensor):
        raise AlignError(f"{files[-1]}: is {tensor.what}; only real numbers and booleans can be compared")
    # Paddle's .numpy() gives bf16 as its bit patterns.
    bits = tensor.dtype == "uint16" and "bfloat16" in dtype
    return dataclasses.replace(tensor, key=key, native=native, dtype="bfloat16" if bits else tensor.dtype)


def _locate(written: str, report: Path) -> Path:
    """The file under the report's own folder. A later run may have overwritten the path that the report names."""
    parts = re.split(r"[/\\]", written)
    for start in reversed(range(len(parts))):
        if parts[start] in ("..", "") or "\0" in parts[start]:
            break
        if (file := report.parent.joinpath(*parts[start:])).is_file():
            return file
    raise AlignError(f"{report}: {'/'.join(parts[-2:])} is missing from its folder")
