"""Training a PaddleFleet model on one rank."""

from __future__ import annotations

import functools
from typing import Any

import paddle
from paddle.distributed import fleet

from alignment.drivers.failures import done_by
from alignment.drivers.paddle import loop, runtime
from alignment.drivers.paddleformers.library import load_model
from alignment.drivers.progress import Ready
from alignment.reference.mesh import Mesh
from alignment.reference.model.losses import Losses, TokenLoss
from alignment.spec.job import IGNORED_LABEL, Job

LIBRARY = "PaddleFleet"
# Fused kernels have no float64, and DeepEP needs several GPUs.
_OFF = (
    "apply_rope_fusion bias_activation_fusion bias_dropout_fusion fuse_swiglu persist_layer_norm moe_deep_gemm "
    "moe_expert_fusion moe_permute_fusion moe_router_fusion moe_shared_expert_overlap moe_use_fusion_node "
    "fp32_residual_connection moe_router_force_load_balancing"
)
_SETTINGS = {
    **dict.fromkeys(_OFF.split(), False),
    "_attn_implementation": "eager",
    "moe_token_dispatcher_type": "alltoall",
    # A case has none of these, and the library turns them on by default.
    **dict.fromkeys(("dsa_indexer_loss_coeff", "router_aux_loss_coef", "moe_router_bias_update_rate"), 0.0),
}


def train(job: Job, ready: Ready) -> dict[str, Any]:
    facts = runtime.prepare(job)
    with done_by(LIBRARY, "start"):
        _start(job)
    settings = _SETTINGS | {"use_accuracy_compatible": job.use_accuracy_compatible}
    if job.config().get("q_lora_rank"):  # without it, the norms of latent attention are neither built nor loaded
        settings["use_qk_norm"] = True
    model = load_model(job, fleet_settings=settings)
    ready(model)
    loop.run(job, Mesh(), model, forward=functools.partial(_forward, model))
    return facts


def _start(job: Job) -> None:
    """As PaddleFormers' trainer does on one card."""
    from paddlefleet.training import initialize_fleet
    from paddleformers.trainer.trainer_utils import set_random_seed

    strategy = fleet.DistributedStrategy()
    kinds = ("dp", "mp", "pp", "sharding", "sep", "cp", "ep", "moe_sharding")
    strategy.hybrid_configs = {f"{kind}_degree": 1 for kind in kinds}
    initialize_fleet(strategy)
    set_random_seed(job.recipe.seed or 1)


def _forward(model: Any, input_ids: paddle.Tensor, labels: paddle.Tensor, position_ids: paddle.Tensor) -> Losses:
    """As the pipeline's schedule calls them. The library's loss is a microbatch's mean, and the loop wants its sum."""
    loss, counted = model._loss_fn[0], int((labels != IGNORED_LABEL).sum())
    with done_by(LIBRARY, "run the model"):
        logits = model.forward({"input_ids": input_ids, "position_ids": position_ids})
        total = loss(logits, labels) * counted
        per_token = loss.loss_func(logits.detach().astype("float32"), labels).reshape(labels.shape)
    return Losses(total, TokenLoss(total, counted, per_token))
