"""A job as ms-swift's arguments."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import swift
import torch
from mcore_bridge import ModelConfig
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig
from swift.megatron import MegatronArguments

from alignment.errors import AlignError, did_you_mean
from alignment.patches.megatron import accuracy
from alignment.spec.job import Job
from alignment.spec.model import ModelConfig as Checkpoint

# Where the defaults need TE or apex, or would add a term that the other side has not. Options may override these.
_DEFAULTS = {
    "attention_backend": "unfused",
    "masked_softmax_fusion": False,
    "gradient_accumulation_fusion": False,
    "moe_aux_loss_coeff": 0.0,
}
# What the taps rely on: gradients in `main_grad`, and whole experts.
_REQUIRED = {
    "tuner_type": "full",
    "check_model": False,
    "use_megatron_fsdp": False,
    "calculate_per_token_loss": True,
    "expert_tensor_parallel_size": 1,
    "moe_shared_expert_overlap": False,
    "fp16": False,
}
_EXTRA = "megatron_extra_kwargs"  # ms-swift hands these to the model's config as they are
_BIAS_RATE = "moe_router_bias_update_rate"
# Arguments that ms-swift passes on under another name. The rest have an effect only if one of the configs has them.
_RENAMED = (
    _EXTRA,
    "accumulate_allreduce_grads_in_fp32",
    "decoder_first_pipeline_num_layers",
    "decoder_last_pipeline_num_layers",
    "lr_warmup_init",
)


def field_names(*classes: Any) -> set[str]:
    return {field.name for each in classes for field in dataclasses.fields(each)}


def swift_arguments(job: Job, model: Checkpoint) -> MegatronArguments:
    """Making these also starts the process groups and seeds the generators."""
    fixed = _REQUIRED | _from_case(job, model)
    _check_options(job, fixed)
    chosen: dict[str, Any] = _DEFAULTS | _recompute(job) | (accuracy.ARGUMENTS if job.use_accuracy_compatible else {})
    chosen |= {"accumulate_allreduce_grads_in_fp32": fixed["bf16"], **job.options}
    extra = {_BIAS_RATE: job.recipe.router_bias_update_rate, "deterministic_mode": job.deterministic_mode}
    chosen[_EXTRA] = extra | job.options.get(_EXTRA, {})
    return MegatronArguments(**_accepted(chosen | fixed))


def _accepted(arguments: dict[str, Any]) -> dict[str, Any]:
    """Releases and forks differ.

    A feature that this one lacks is off, so it is refused only if the case turns it on.
    """
    known = field_names(MegatronArguments)
    for name, value in arguments.items():
        if name not in known and value:
            raise AlignError(
                f"the ms-swift in {Path(swift.__file__).parent} has no argument {name}, "
                f"and this case needs it to be {value!r}"
            )
    return {name: value for name, value in arguments.items() if name in known}


def _from_case(job: Job, model: Checkpoint) -> dict[str, Any]:
    recipe, parallel, half = job.recipe, job.parallel, job.dtype == "bfloat16"
    same = ("seed", "micro_batch_size", "lr", "min_lr", "weight_decay", "clip_grad")
    fork_switches = field_names(MegatronArguments) & {"use_accuracy_compatible", "deterministic_mode"}
    return {
        **{name: getattr(recipe, name) for name in (*same, "adam_beta1", "adam_beta2", "adam_eps")},
        **{name: getattr(job, name) for name in fork_switches},
        "model": job.checkpoint,
        "model_type": model.model_type,
        "torch_dtype": torch.bfloat16 if half else torch.float32,
        "bf16": half,
        "ddp_backend": "nccl" if job.device == "cuda" else "gloo",
        "tensor_model_parallel_size": parallel.tp,
        "sequence_parallel": parallel.sp,
        "expert_model_parallel_size": parallel.ep,
        "pipeline_model_parallel_size": parallel.pp,
        **({"virtual_pipeline_model_parallel_size": parallel.vpp} if parallel.vpp > 1 else {}),  # or left to `options`
        "context_parallel_size": parallel.cp,
        **({"cp_comm_type": "all_gather"} if parallel.cp > 1 else {}),  # the only kind without Transformer Engine
        "padding_free": recipe.packing,
        "use_distributed_optimizer": parallel.sharded_optimizer,
        "global_batch_size": recipe.microbatches * recipe.micro_batch_size,
        "train_iters": recipe.steps,
        "lr_decay_style": recipe.lr_schedule,
        "lr_decay_iters": recipe.schedule_steps,
        "lr_warmup_iters": recipe.warmup_steps,
        "mtp_num_layers": model.mtp_layers or None,
        "mtp_loss_scaling_factor": recipe.mtp_loss_weight,
        "dsa_indexer_loss_coeff": recipe.indexer_loss_weight,
        **({"moe_aux_loss_coeff": recipe.aux_loss_weight} if recipe.aux_loss_weight else {}),
    }


def _recompute(job: Job) -> dict[str, Any]:
    if job.recipe.recompute:
        return {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    return {"recompute_granularity": "none"}


def _check_options(job: Job, fixed: dict[str, Any]) -> None:
    where, known = f"sides.{job.side}.options", field_names(MegatronArguments)
    effective = field_names(ModelConfig, OptimizerConfig, DistributedDataParallelConfig).union(_RENAMED)
    for name in job.options:
        if name not in known:
            raise AlignError(f"{where}: ms-swift has no argument {name!r}{did_you_mean(name, known)}")
        if name in fixed:
            raise AlignError(f"{where}: {name} cannot be set here; this case needs it to be {fixed[name]!r}")
        if name not in effective:
            raise AlignError(f"{where}: {name} would have no effect: it reaches neither the model nor the optimizer")
    if job.options.get("overlap_param_gather") and not job.parallel.sharded_optimizer:
        raise AlignError(f"{where}: overlap_param_gather needs `sharded_optimizer: true` in the side's `parallel`")
    extra, settings = job.options.get(_EXTRA, {}), field_names(ModelConfig)
    if not isinstance(extra, dict):
        raise AlignError(f"{where}.{_EXTRA} must be a mapping, found {extra!r}")
    if _BIAS_RATE in extra and job.recipe.router_bias_update_rate:
        raise AlignError(f"{where}.{_EXTRA}: {_BIAS_RATE} cannot be set here; train.router_bias_update_rate sets it")
    for name in extra:
        if name not in settings:
            raise AlignError(f"{where}.{_EXTRA}: Megatron has no setting {name!r}{did_you_mean(name, settings)}")
