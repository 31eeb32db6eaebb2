"""Reading the files that users already have as a `Dump`. See docs/files.md.

Readers leave two entries in `Dump.info`: `evidence`, a word of `Result.evidence`, and `notes` for the user.
Whatever is not compared is in `Dump.left_out`.

Byte-order marks, UTF-16, CRLF and colour codes make no difference. In logs, neither do launcher prefixes, progress
bars, interleaved ranks or stray bytes. A truncated file, an empty directory, a pipe, inputs with no name in common, and
a file that both sides read (also through a link) give exit status 2. So does a run's side folder whose dumps were
pruned: name `SIDE/logs` or `SIDE/loss.json` to compare what is left.

In a directory, a file that is not compared still allows exit status 0 if it is:

- settings, a tokenizer, code, a document, `training_args.bin`, `rng_state.pth` or a hidden folder. Settings with a NaN
  do not, and those with a loss count as an unknown format;
- a log without a loss or a NaN;
- in a run's side folder, beside the dump, and no tensor file;
- anchors or logged losses without a NaN, where the other side has only the other of the two;
- arrays or losses, where the other side is a single file and has none;
- in an unknown format, and the other side has the same bytes under the same name.

A damaged file or a broken link never does. Nor does a log that ends in a crash, stops before another log does, or has
no loss and is from a later attempt.

The readers follow the public sources of PaddleFleet, PaDiff, reprod_log, ms-swift and Megatron-LM. The tests also read
files that torch and Paddle wrote on a CPU.
"""

from alignment.dump.readers.options import ReadOptions
from alignment.dump.readers.pairing import open_any, open_pair

__all__ = ["ReadOptions", "open_any", "open_pair"]
