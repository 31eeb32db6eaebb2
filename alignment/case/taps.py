"""The taps that both sides must produce: only places where all stacks compute the same quantity."""

from __future__ import annotations

from collections.abc import Iterator

from alignment.capture.selection import Tap
from alignment.reference.architecture import Architecture, mtp_loss_name

BOTH = ("input", "output", "output_grad", "input_grad")
# For a module that some stack fuses with its siblings, so that it has no input gradient of its own.
OUTPUT = ("output", "output_grad")


def taps_of(model: Architecture, *, indexer_loss: bool) -> Iterator[Tap]:
    yield Tap("model.embed_tokens", OUTPUT)
    for layer in range(model.layers):
        yield from _block(model, layer, indexer_loss)
    yield Tap("model.norm", BOTH)
    for depth in range(model.mtp_layers):
        prefix = f"model.layers.{model.layers + depth}"
        yield Tap(f"{prefix}.embed_tokens", OUTPUT)
        yield from _modules(prefix, BOTH, "enorm", "hnorm", "eh_proj")
        yield from _block(model, model.layers + depth, indexer_loss)
        yield Tap(f"{prefix}.shared_head.norm", BOTH)
        yield from _head(f"{prefix}.shared_head.head", mtp_loss_name(depth))
    yield from _head("lm_head", "loss")


def _modules(prefix: str, kinds: tuple[str, ...], *names: str) -> Iterator[Tap]:
    return (Tap(f"{prefix}.{name}", kinds) for name in names)


def _head(name: str, loss: str) -> Iterator[Tap]:
    yield Tap(name, BOTH, consumer=loss)
    yield Tap(f"{loss}.per_token", OUTPUT, owner=loss)


def _block(model: Architecture, layer: int, indexer_loss: bool) -> Iterator[Tap]:
    prefix = f"model.layers.{layer}"
    attention = f"{prefix}.self_attn"
    yield Tap(prefix, BOTH)
    yield from _modules(prefix, BOTH, "input_layernorm", "post_attention_layernorm")
    # The choice at `self_attn` is the one that attention used, which a layer without an indexer has borrowed.
    yield Tap(attention, (*BOTH, "choice") if model.family.indexer else BOTH)
    if model.family.latent_attention:
        # Absorbed MLA never calls kv_b_proj, so that is compared by its weight and gradient only.
        yield from _modules(attention, BOTH, "q_a_proj", "q_a_layernorm", "q_b_proj")
        yield from _modules(attention, BOTH, "kv_a_proj_with_mqa", "kv_a_layernorm")
        yield from (Tap(f"{attention}.{name}", BOTH, owner=attention) for name in ("q_rope", "k_rope"))
    else:
        yield from _modules(attention, OUTPUT, "q_proj", "k_proj", "v_proj")
        if model.qk_norm:
            yield from _modules(attention, BOTH, "q_norm", "k_norm")
    if model.owns_indexer(layer):
        yield from _indexer(f"{attention}.indexer", indexer_loss)
    yield Tap(f"{attention}.o_proj", BOTH)
    if not model.is_moe(layer):
        yield from _mlp(f"{prefix}.mlp")
        return
    block = f"{prefix}.{model.family.moe}"
    yield Tap(block, BOTH)
    # The gate's output is [batch, sequence, experts], zero where an expert was not chosen.
    yield Tap(f"{block}.gate", (*BOTH, "scores", "choice"), consumer=f"{block}.experts")
    yield Tap(f"{block}.experts", OUTPUT)
    if model.shared_experts:
        yield from _mlp(f"{block}.shared_experts")


def _mlp(name: str) -> Iterator[Tap]:
    yield Tap(name, BOTH)
    yield from _modules(name, OUTPUT, "gate_proj", "up_proj")
    yield Tap(f"{name}.down_proj", BOTH)


def _indexer(name: str, trained: bool) -> Iterator[Tap]:
    """The indexer's inputs are detached, and only its own loss gives it gradients."""
    yield Tap(name, ("scores", "choice", "loss") if trained else ("scores", "choice"))
    yield from _modules(name, ("input", *OUTPUT) if trained else ("input", "output"), "wq_b", "wk", "weights_proj")
    yield Tap(f"{name}.k_norm", BOTH if trained else ("input", "output"))
    yield Tap(f"{name}.k_rope", ("input", "output"), owner=name)
