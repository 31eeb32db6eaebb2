"""Parallel layouts: which can work, and how much padding they need."""

from __future__ import annotations

import math
from collections.abc import Iterator

from alignment.spec.job import Parallel, Recipe
from alignment.spec.model import ModelConfig


def pad_multiple(parallel: Parallel) -> int:
    """Paddle's rule, 2 x TP x CP under sequence parallel. ms-swift's own is TP x CP. CP cuts a row into 2 x CP."""
    return 2 * parallel.cp * (parallel.tp if parallel.sp else 1) if parallel.sp or parallel.cp > 1 else 1


def layout_problems(parallel: Parallel, model: ModelConfig, recipe: Recipe) -> Iterator[str]:
    """A check that needs a fact which the config does not give is left to the library."""
    tp, ep, dp, cp = parallel.tp, parallel.ep, parallel.dp, parallel.cp
    by_tp = {"attention heads": model.heads, "key-value heads": model.kv_heads}
    by_tp |= {str(model.key(fact)): model.fact(fact) for fact in ("vocab", "mlp_size")}
    if model.shared_experts and model.expert_size:
        by_tp["the shared experts' width"] = model.expert_size * model.shared_experts
    for what, count in by_tp.items():
        if count and count % tp:
            yield f"{what} ({count}) cannot be divided over tp={tp}"
    if tp > 1 and model.experts and not parallel.sp:
        yield "an MoE model under tp needs sp: true"
    if parallel.sp and recipe.pad_multiple and recipe.pad_multiple % tp:
        yield f"train.pad_multiple ({recipe.pad_multiple}) must be a multiple of tp={tp} under sp"
    if ep > 1 and model.experts == 0:
        yield f"ep={ep} needs a model with experts"
    elif model.experts and model.experts % ep:
        yield f"experts ({model.experts}) cannot be divided over ep={ep}"
    if cp > 1 and recipe.pad_multiple and recipe.pad_multiple % (least := cp * math.lcm(2, tp if parallel.sp else 1)):
        yield f"train.pad_multiple ({recipe.pad_multiple}) must be a multiple of {least} under cp={cp}"
    if tp * cp * dp % ep:
        yield f"ep={ep} must divide tp x {'cp x ' * (cp > 1)}dp ({tp * cp * dp})"
    if recipe.microbatches % dp:
        yield f"train.microbatches ({recipe.microbatches}) cannot be divided over dp={dp}"
    yield from pipeline_problems(parallel, model, recipe)


def pipeline_problems(parallel: Parallel, model: ModelConfig, recipe: Recipe) -> Iterator[str]:
    pp, vpp, dp = parallel.pp, parallel.vpp, parallel.dp
    if vpp > 1 and pp == 1:
        yield f"vpp={vpp} needs a pipeline; set pp to 2 or more"
        return
    if vpp > 1 and recipe.microbatches % (pp * dp):
        yield f"under vpp, train.microbatches ({recipe.microbatches}) must be a multiple of pp x dp ({pp * dp})"
    if model.layers and model.layers % (pp * vpp):
        yield f"layers ({model.layers}) cannot be divided over pp={pp}" + f" x vpp={vpp}" * (vpp > 1)
    elif model.layers and model.has_indexer:
        kind = "virtual" if vpp > 1 else "pipeline"
        for stage, first in enumerate(range(0, model.layers, model.layers // (pp * vpp))):
            if not model.owns_indexer(first):
                yield f"{kind} stage {stage} would start on layer {first}, which shares an earlier layer's indexer"
