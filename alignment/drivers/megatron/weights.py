"""Loading a checkpoint through mcore-bridge, with proof. The bridge itself skips what it cannot find."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from alignment.dump.checkpoint import open_checkpoint
from alignment.errors import AlignError
from alignment.spec.model import ModelConfig


def load_weights(chunks: Sequence[torch.nn.Module], folder: Path, model: ModelConfig) -> None:
    """Fill every parameter, and prove by exporting them again that each of the checkpoint's tensors is in its place."""
    tensors = [pair for chunk in chunks for pair in chunk.named_parameters()]
    tensors += [pair for chunk in chunks for pair in chunk.named_buffers() if pair[0].endswith(".expert_bias")]
    for _, tensor in tensors:
        tensor.data.fill_(torch.nan)
    try:
        chunks[0].config.bridge.load_weights(chunks, str(folder))
    except KeyError as error:
        raise AlignError(f"{folder}: Megatron's model needs a tensor {error} that the checkpoint lacks") from error
    problems = (f"{name} was not filled, or was filled with NaN" for name, tensor in tensors if tensor.isnan().any())
    if problem := next(problems, None) or next(_export_problems(chunks, folder, model), None):
        raise AlignError(f"{folder}: after loading it into Megatron, {problem}")


def _export_problems(chunks: Sequence[torch.nn.Module], folder: Path, model: ModelConfig) -> Iterator[str]:
    stored = open_checkpoint(folder)
    unused = {name for name in stored if not model.why_skipped(name)}
    for name, exported in chunks[0].config.bridge.export_weights(list(chunks)):
        if name in stored and name in unused:
            unused.remove(name)
            if not torch.equal(exported.cpu(), torch.from_numpy(stored[name].read()).to(exported.dtype)):
                yield f"{name} is exported with other values than it has in the checkpoint"
        elif not model.why_skipped(name):
            yield f"the model has a tensor {name} that the checkpoint lacks"
    yield from (f"{name} is in no part of the model" for name in sorted(unused))
