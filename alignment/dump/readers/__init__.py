"""Whatever users already have, read as a `Dump`. See docs/files.md.

Readers leave two entries in `Dump.info`: `evidence`, a word of `Result.evidence`, and `notes` for the user.
Whatever is not compared is in `Dump.left_out`.
"""

from alignment.dump.readers.options import ReadOptions
from alignment.dump.readers.pairing import open_any, open_pair

__all__ = ["ReadOptions", "open_any", "open_pair"]
