import hashlib
import json

import numpy as np
import pytest

from alignment.dump.keys import Key
from alignment.dump.writer import DumpWriter, Label


@pytest.fixture(scope="session")
def write_dump():
    """Writes one float32 tensor named x, and then a loss."""

    def write(path, values=(1, 2, 3, 4)):
        writer = DumpWriter(path)
        writer.add(Label(Key(1, 0, "output", "x"), "float32"), np.asarray(values, np.float32))
        writer.add(Label(Key(1, None, "loss", "loss"), "float32"), np.asarray(2.5, np.float32))
        writer.finish({"side": path.name})
        return path

    return write


@pytest.fixture(scope="session")
def reseal():
    """Replaces a dump's index and parts of its manifest, and keeps the two consistent, as a faulty writer would."""

    def reseal(path, index=None, **changes):
        manifest = json.loads((path / "manifest.json").read_text())
        if index is not None:
            (path / "rank0.index.jsonl").write_bytes(index)
            manifest["index_sha256"] = hashlib.sha256(index).hexdigest()
        (path / "manifest.json").write_text(json.dumps(manifest | changes))

    return reseal
