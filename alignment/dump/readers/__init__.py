"""Whatever users already have, read as a `Dump`. See docs/files.md.

Readers leave two entries in `Dump.info`: `evidence`, a word of `Result.evidence`, and `notes` for the user.
"""

from alignment.dump.readers.formats import open_any
from alignment.dump.readers.options import ReadOptions
from alignment.dump.readers.pairing import open_pair

__all__ = ["ReadOptions", "open_any", "open_pair"]
