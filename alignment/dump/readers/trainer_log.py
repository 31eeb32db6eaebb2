"""A trainer's console output, read in one pass: anchors, each step's numbers, and how it ends."""

from __future__ import annotations

import math
import re
from collections import defaultdict, deque
from pathlib import Path

import numpy as np

from alignment.dump.readers import anchors
from alignment.dump.readers.options import PRINTED, ReadOptions
from alignment.dump.readers.series import EIGHT_DECIMALS, BadRecord, Series, as_number, as_step, last_digit, significant
from alignment.dump.readers.stray_numbers import StrayNumbers
from alignment.dump.readers.terms import LOSS, LR, MAIN_LOSSES, STEP_NAMES, is_loss, is_occasional, term_of
from alignment.dump.readers.text import NUMBER, blocks_of, clean, line_number, marked_lines
from alignment.errors import AlignError

MEGATRON, PADDLEFORMERS, SWIFT = "Megatron log", "PaddleFormers log", "ms-swift log"

# Only lines with one of these are decoded.
_MARKS = (
    (b"_loss", re.compile(rb"_loss(?:\x1b|:[ \t\xc2\xa0]*(?:rank|\x1b)|(?<=eval_loss):).*")),
    (
        b"iteration",
        re.compile(rb"iteration(?:['\"\x1b]|[ \t\xc2\xa0]+(?:\x1b|[0-9]+[ \t\xc2\xa0]*(?:[/|\x1b]|on ))).*"),
    ),
    (b"global_step", re.compile(rb"global_step['\"/:\x1b].*")),
    (b"Total optimization steps", re.compile(rb"Total optimization steps.*")),
)
_TAIL_BYTES = 1 << 16

_ITERATION = re.compile(r"iteration\s+(\d+)\s*/\s*(\d+)\s*\|")
_VALIDATION = re.compile(r"validation loss at iteration (\d+)(?: on (validation|test) set)?\s*\|")
_NAN_COUNT = "number of nan iterations"
_DICT = re.compile(r"""\{\s*['"][^{}]*\}?""")
_PREFIX = re.compile(r".*(?: - |\]|:\s|\s\s)\s*")  # a logger's or a launcher's, before the first key
_PLANNED = re.compile(r"Total optimization steps\s*=\s*([\d,]+)")
_NUMBER = re.compile(NUMBER, re.ASCII)


class Log:
    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path = path
        self.anchors: anchors.Streams = defaultdict(list)
        self.series = Series(path, "", options)
        self.series.means = True
        self.strays = StrayNumbers(path, options)
        self.tail = ""  # the end of what follows the last record
        self.skipped_printed = False
        self._wants_printed = not options.ignores(PRINTED)
        self._iterations: list[int] = []  # Megatron's
        self._nan_iterations: list[int] = []
        self._step = 0
        self._read()
        self._mark_omitted_losses()

    def _read(self) -> None:
        position = 0
        tail: deque[bytes] = deque(maxlen=2)
        for block in blocks_of(self.path):
            after, records = 0, set()
            for start, end, line in marked_lines(block, _MARKS):
                try:
                    if self._line(line):
                        after = end
                        records.add(end)
                except BadRecord as error:
                    raise AlignError(f"{self.path}, line {line_number(self.path, position + start)}: {error}") from None
            if self._wants_printed:
                self.strays.scan(block, records)
            position += len(block)
            if after:
                tail.clear()
            if block:
                tail.append(block[after:])
        self.tail = clean(b"".join(tail)[-_TAIL_BYTES:])

    def _line(self, line: str) -> bool:
        """Whether it held a record."""
        found = False
        if "rank=" in line:
            line, found = anchors.take_records(line, self.anchors)
            if found and "loss" not in line and "iteration" not in line:
                return True
        if not self._wants_printed:
            self.skipped_printed = self.skipped_printed or "loss" in line
            return found
        if "|" in line and len(parts := _ITERATION.split(line)) > 1:
            for step, planned, fields in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
                self._megatron(as_step(step), as_step(planned), fields)
            return True
        if "{" in line and any([self._swift(text) for text in _DICT.findall(line)]):  # noqa: C419 - each is read
            return True
        if "global_step: " in line or (self.series.format == PADDLEFORMERS and "eval_loss:" in line):
            return ("loss" in line and self._paddleformers(line)) or found
        if match := _VALIDATION.search(line):
            self._validation(as_step(match[1]), match[2], line[match.end() :])
        elif match := _PLANNED.search(line):
            self.series.planned = as_step(match[1].replace(",", ""))
        return found or bool(match)

    def _megatron(self, step: int, planned: int, text: str) -> None:
        """`iteration 3/ 100 | lm loss: 1.093393E+01 | grad norm: 1.500 |`"""
        series = self.series
        series.format, series.planned = MEGATRON, planned
        self._iterations.append(step)
        *fields, rest = text.split("|")
        losses, nan = 0, False
        for field in fields:
            key, _, printed = field.partition(":")
            if series.wants(key):
                losses += "loss" in key
                self._add_printed(step, key, printed.strip())
            elif _NAN_COUNT in key and printed.strip() != "0":
                nan = True
            elif "n" in printed or "N" in printed:
                series.check(step, key, printed)
        if nan:
            self._nan_iterations.append(step)
        # The closing bar shows that nothing was cut off. Another rank's output may follow it.
        if rest.strip() and (not (losses or series.ignored) or not text.endswith("\n") or _starts_a_term(rest)):
            raise BadRecord(f"the line of iteration {step} is truncated or garbled")

    def _add_printed(self, step: int, key: str, printed: str) -> None:
        if printed.isdecimal():
            self.series.add(step, key, float(printed), 1.0)
            return
        if not _NUMBER.fullmatch(printed):
            raise BadRecord(f"the line of iteration {step} is truncated or garbled: {key.strip()} is {printed!r:.40}")
        value = float(printed)
        self.series.add(step, key, value, last_digit(printed) if math.isfinite(value) else 0.0)

    def _validation(self, step: int, final_set: str | None, text: str) -> None:
        """`validation loss at iteration 100 on test set | lm loss value: 1.0E+01 | lm loss PPL: 2.2E+04 |`"""
        for field in text.split("|")[:-1]:
            key, _, printed = field.partition(" value:")
            if printed:
                name = {None: "eval", "validation": "final", "test": "test"}[final_set]
                self._add_printed(step, f"{name} {key.strip()}", printed.strip())
            else:
                self.series.check(step, *field.partition(":")[::2])

    def _mark_omitted_losses(self) -> None:
        """Megatron leaves a term out of its line when it is NaN, and also when it is negative."""
        if not self._iterations:
            return
        series = self.series
        held = {key: steps for key, steps in series.steps_by_key().items() if is_loss(term_of(key) or "")}
        held = {key: steps for key, steps in held.items() if not is_occasional(series.term_of(key))}
        if not held and not self._nan_iterations and not series.ignored:
            raise AlignError(f"{self.path}: its lines hold no loss: either all were NaN, or it has another name")
        by_term: dict[str, list[str]] = defaultdict(list)
        for key in held:
            by_term[series.term_of(key)].append(key)
        for term, keys in by_term.items():
            omitted = np.setdiff1d(self._iterations, np.concatenate([held[key] for key in keys])).tolist()
            if term in MAIN_LOSSES or term.startswith("mtp_loss"):  # these are never negative
                for step in omitted:
                    series.add(step, keys[0], math.nan, 0.0)
            elif omitted:
                series.doubts[keys[0]] = f"{term} is absent at step {omitted[0]}, as Megatron does with a NaN"
        main = by_term[LOSS][0] if LOSS in by_term else "lm loss"
        for step in self._nan_iterations:
            printed = main in held and step in held[main]  # as the mean of the other iterations
            series.add(step, "loss of a skipped iteration" if printed else main, math.nan, 0.0)

    def _swift(self, text: str) -> bool:
        """`{'loss': 2.51234567, 'iteration': '3/100'}`. With transformers 5, numbers are quoted, in 4 digits."""
        if "loss" not in text:
            return False
        series = self.series
        fields = text.replace('"', "'").lstrip("{ '").replace(", '", ",'").split(",'")
        items = dict([field.partition("':")[::2] for field in fields])
        name = next(filter(items.__contains__, STEP_NAMES), None)
        if name is None or not (LOSS in items or any("loss" in key and term_of(key) for key in items)):
            return False
        if not text.endswith("}"):
            raise BadRecord("the record is truncated or garbled")
        series.format, series.eight_decimals = SWIFT, True
        step, _, planned = items.pop(name).strip(" '}").partition("/")
        self._step, series.planned = as_step(step), as_step(planned) if planned else series.planned
        for key, printed in items.items():
            if series.wants(key):
                number = printed.strip(" '}")
                value = as_number(None if number in ("None", "null") else number, key, self._step)
                series.add(self._step, key, value, EIGHT_DECIMALS + (significant(value, 4) if "'" in printed else 0))
            else:
                series.check(self._step, key, printed)
        return True

    def _paddleformers(self, line: str) -> bool:
        """`loss: 9.12345678, learning_rate: 1e-06, global_step: 3, ...`. An evaluation names no step."""
        series, steps, items, others = self.series, set(), [], []
        for field in line.split(", "):
            key, _, printed = field.rpartition(": ")
            if "]" in key or ":" in key or "  " in key or " - " in key:
                key = _PREFIX.sub("", key, 1)
            if key == "global_step":
                steps.add(printed.strip())
            elif series.wants(key):
                items.append((key, printed))
            elif "n" in printed or "N" in printed:
                others.append((key, printed))
        if len(steps) > 1 or (not steps and "global_step: " in line):
            raise BadRecord("the record is truncated or garbled")
        if not line.endswith("\n") and term_of(key):
            raise BadRecord(f"truncated: it ends inside {key}, or lacks its last line end")
        series.format = PADDLEFORMERS
        self._step = as_step(steps.pop()) if steps else self._step
        for key, printed in others:
            series.check(self._step, key or "a value", printed)
        for key, printed in items:
            value = as_number(printed, key, self._step)
            series.add(self._step, key, value, significant(value, 4) if term_of(key) == LR else EIGHT_DECIMALS)
        return bool(items)


def _starts_a_term(text: str) -> bool:
    return term_of(text.partition(":")[0]) is not None
