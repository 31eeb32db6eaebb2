"""File names and the version of the dump format, shared by its writer and its reader. See docs/formats.md."""

FORMAT = "align-dump"
VERSION = 2
READABLE_VERSIONS = (1, 2)


def manifest_name(rank: int) -> str:
    return "manifest.json" if rank == 0 else f"manifest.rank{rank}.json"


def index_name(rank: int) -> str:
    return f"rank{rank}.index.jsonl"


def tensor_file_name(rank: int, number: int) -> str:
    return f"rank{rank}.{number:05d}.safetensors"
