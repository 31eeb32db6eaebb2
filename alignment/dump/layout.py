"""File names and the version of the dump format, shared by its writer and its reader. See docs/formats.md.

A dump is a directory. Each rank writes its own files, and nothing is gathered.

- `rankR.NNNNN.safetensors`: values or sketches, as ordinary safetensors files. Equal tensors of a rank are stored once,
  under the first one's name. A new file starts after 1 GiB or a few hundred tensors.
- `rankR.index.jsonl`: one record a line, in the order of execution.
- `classes.rankR.json`: each module's class, file and line, by the framework's name. Earlier dumps lack it.
- `operations.rankR.npz`: only in a traced run, the operations and their results. It is internal, and may change.
- `saved/`: only in a run that was resumed, a dump of the weights and the optimizer's state as they were before saving.
- `manifest.json` (rank 0) and `manifest.rankR.json`: written last and atomically, so a dump that was cut off has none.

Readers refuse an unknown version and ignore unknown fields. In version 1 every record has its own bytes; the tests open
tests/dump/data/version1. Version 3 adds the kinds of the optimizer's state, `saved/`, and packed rows.
A manifest has:

- `format`, `version`; `rank`, `world_size`, `stage` (of the pipeline); `run`, which is equal on all ranks of one run.
- `records`, `index_sha256`: the length of the index and its hash.
- `files`: each tensor file's `name`, `bytes`, `mtime_ns` and `ctime_ns`.
- `info`: side, backend, precision, device, layout, packages and patches. Rank 0's is used.
- `settings`: by module, what could explain a difference, such as a norm's `eps`.
- `parameters`: by parameter, its `role` (`trained`, `frozen` or `buffer`), how it was `paired` with its name, and
  `oriented` if the framework says how it is stored.

A record has:

- `step`, from 1, and `micro`, the microbatch's place in the global batch from 0, or null for the whole step.
- `kind` (see keys.py); `name`, after pairing, which for a library's model is the checkpoint's; `native`, the
  framework's.
- `dtype` and `shape` of this rank's piece: float64, float32, float16, bfloat16, float8_e4m3fn, float8_e5m2, bool, or an
  integer of 8 to 64 bits.
- `digest`: `algorithm:hex` over the dtype and shape (`bfloat16[1, 2]`) and then the little-endian elements in C order.
  It is `xxh3` (128 bits), or the first 128 bits of `sha256` where the trainer has no xxhash. Where only digests or
  sketches are kept, a tensor on an accelerator is digested there, as `mix64`, which mixes in each element's position.
- `finite`: whether it is free of NaN and Inf.
- `file`, `at`: the position in `files`, and the byte offset. Records with one digest may share them. They are absent
  when only a digest or a `sketch` (see sketch/stored.py) was kept.
- `place`: for a shard, the `whole` shape, this piece's `offset`, and which `summand` it is of how many `summands`.
  For packed rows it also has `tokens`, the number in the whole. Each document is a row, as long as its pieces reach.
- `sequence_axes`: the axes along which padding may differ.
- `owner`: the module whose code produced it, where the name would mislead.

A rank may write several pieces of a tensor. The pieces of each summand must tile the whole exactly, or with `tokens`
the start of each row. Summands are added in float64. Pieces in the same place are copies, which are compared with each
other.
"""

FORMAT = "align-dump"
VERSION = 3
READABLE_VERSIONS = (1, 2, 3)
SAVED = "saved"


def manifest_name(rank: int) -> str:
    return "manifest.json" if rank == 0 else f"manifest.rank{rank}.json"


def index_name(rank: int) -> str:
    return f"rank{rank}.index.jsonl"


def tensor_file_name(rank: int, number: int) -> str:
    return f"rank{rank}.{number:05d}.safetensors"
