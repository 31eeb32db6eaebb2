"""Where a case's baselines are kept."""

from __future__ import annotations

import re
import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path

from alignment.dump.model import Dump
from alignment.files import write_atomic


@dataclass(frozen=True)
class Store:
    folder: Path
    case: str

    @classmethod
    def beside(cls, case_file: Path) -> Store:
        """`baselines/` next to a `configs/` folder, and otherwise next to the case file."""
        home = case_file.parent.parent if case_file.parent.name == "configs" else case_file.parent
        return cls(home / "baselines", case_file.stem)

    @property
    def lifted(self) -> Path:
        return self.folder / f"{self.case}.tsv"

    def native(self, side: str, dump: Dump) -> Path:
        return self.folder / f"{self.case}.{side}.{machine_key(dump)}.tsv"

    def tensors(self, checksum: str, side: str) -> Path:
        """Named after the baseline's checksum, so that an earlier baseline's tensors are never used by mistake."""
        return self.folder / "tensors" / f"{self.case}.{checksum}" / side

    def keep_tensors(self, checksum: str, side: str, dump: Dump) -> None:
        target = self.tensors(checksum, side)
        write_atomic(self.folder / "tensors" / ".gitignore", "*\n")
        partial = target.with_name(f".{side}.{uuid.uuid4().hex[:8]}.partial")
        try:
            shutil.copytree(dump.path, partial)
            if not target.exists():
                partial.rename(target)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def machine_key(dump: Dump) -> str:
    """What native bits depend on besides the code: the device, its instruction set, and on a CPU the thread count."""
    info = dump.info
    parts = [info.get("device"), info.get("machine"), info.get("device_name")]
    parts += [f"{info.get('threads')}t"] if info.get("device") == "cpu" else []
    return re.sub(r"[^a-z0-9_]+", "-", "-".join(str(part) for part in parts if part).lower())
