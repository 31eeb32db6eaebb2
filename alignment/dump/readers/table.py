"""Losses in a table: the CSV exports of TensorBoard and W&B, and what spreadsheets save."""

from __future__ import annotations

import csv
import itertools
import re
from pathlib import Path
from typing import NamedTuple

from alignment.dump.readers.formats import LOSSES
from alignment.dump.readers.options import ReadOptions
from alignment.dump.readers.series import INEXACT, BadRecord, Series, as_number, as_step
from alignment.dump.readers.terms import LOSS, STEP_NAMES, term_of
from alignment.dump.readers.text import lines_of, text_head_of
from alignment.errors import AlignError

_TITLE_LINES = 20  # that may come before the header
_VALUE = "value"  # TensorBoard's name for its one column
_TERM_IN_NAME = re.compile(
    r"(?<![a-z])(grad.norm|learning.rate|lr|mtp(.\d+)?.loss|(eval|val|validation).loss)(?![a-z])"
)


class Header(NamedTuple):
    delimiter: str
    cells: list[str]
    step: int  # the column that holds it


def _key(cell: str) -> str:
    """W&B puts the run's name before the metric's, and adds each metric's range as two more columns."""
    key = cell.rpartition(" - ")[2].strip()
    return "" if key.endswith(("__MIN", "__MAX")) else key


def find_header(head: str) -> Header | None:
    for line, delimiter in itertools.product(head.splitlines()[:_TITLE_LINES], ",;\t"):
        try:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        except csv.Error:
            continue
        keys = list(map(_key, cells))
        names = [re.sub(r"^(train|trainer)/", "", key.lower()).replace(" ", "_") for key in keys]
        step = next((names.index(name) for name in STEP_NAMES if name in names), None)
        if step is not None and ":" not in line.replace("::", "") and (_VALUE in names or any(map(term_of, keys))):
            return Header(delimiter, cells, step)
    return None


def _value_key(series: Series) -> str:
    """Only the name of TensorBoard's file tells what was exported."""
    stem = series.path.stem.lower()
    if "tag-" in stem:
        return re.sub(r"^train_| \(\d+\)$", "", stem.rpartition("tag-")[2])
    if named := _TERM_IN_NAME.search(stem):
        return named[0]
    series.notes.append(f"the column Value of {series.path} was read as the loss")
    return LOSS


def _number(cell: str, delimiter: str) -> str:
    """A spreadsheet's decimal comma becomes a point."""
    if cell.count(",") == 1 and "." not in cell:
        if delimiter == "," and re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell):
            raise BadRecord(f"the comma in {cell!r} may separate decimals or thousands; save numbers without it")
        return cell.replace(",", ".")
    return cell


def _step(cell: str) -> int:
    grouped = re.fullmatch(r"[1-9]\d{0,2}([, '\N{NARROW NO-BREAK SPACE}]\d{3})+", cell)
    return as_step(re.sub(r"\D", "", cell) if grouped else cell.replace(",", "."))


@LOSSES.format("CSV", rank=40, recognise=lambda head: find_header(head.text) is not None)
def read(path: Path, options: ReadOptions) -> Series | None:
    if (header := find_header(text_head_of(path))) is None:
        return None
    series = Series(path, "CSV", options)
    keys = [_value_key(series) if key.lower() == _VALUE else key for key in map(_key, header.cells)]
    wanted = [(place, key) for place, key in enumerate(keys) if place != header.step and series.wants(key)]
    others = [(place, key) for place, key in enumerate(keys) if key and not term_of(key)]
    width = max(place for place, cell in enumerate(header.cells) if cell.strip()) + 1
    titles = [cell.strip() for cell in header.cells]
    rows = csv.reader(lines_of(path), delimiter=header.delimiter, skipinitialspace=True, strict=True)
    begun = False
    try:
        for row in rows:
            cells = [cell.strip() for cell in row]
            if cells == titles or not begun or not any(cells):
                begun = begun or cells == titles
                continue
            if len(cells) < width or any(cells[len(titles) :]):
                raise BadRecord(f"truncated or garbled: it has {len(cells)} cells, and the header has {width}")
            step = _step(cells[header.step])
            for place, key in others:
                series.check(step, key, cells[place])
            for place, key in wanted:
                if cells[place]:
                    series.add(step, key, as_number(_number(cells[place], header.delimiter), key, step), INEXACT)
                else:  # pandas writes a NaN so, and W&B a step that was not logged
                    series.blank[key].append(step)
    except (BadRecord, csv.Error) as error:
        raise AlignError(f"{path}, line {rows.line_num}: {error}") from None
    return series
