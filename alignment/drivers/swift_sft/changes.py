"""What has to change in a recipe for `megatron sft`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from alignment.drivers.recipes.copy import CPU, LAYOUT, LIFT, PRECISION, RESUME, SAME_BATCH, SHORT_RUN, Copy
from alignment.spec.job import Job

_NO_TE = "for running without Transformer Engine"
_UNFUSED = "as ms-swift itself sets it under unfused attention"
_NO_FSDP = "for gradients that can be recorded"
_NEVER = 10**9


def adapt(copy: Copy, job: Job) -> None:
    copy.keys |= {"model": job.checkpoint, "output_dir": str(Path(job.out).parent / "output")}
    copy.set(SHORT_RUN, check_model=False, report_to=None, tensorboard_dir=None, val_dataset=None)
    soon = [key for key in ("save_steps", "eval_steps") if float(copy.get(key) or _NEVER) <= job.recipe.steps]
    copy.set(SHORT_RUN, save_strategy="steps", async_save=False, **dict.fromkeys(soon, _NEVER))
    _resume(copy, job)
    _precision(copy, job)
    _padding_free(copy, job)
    copy.set(_NO_TE, attention_backend="unfused", tp_comm_overlap=False)
    copy.set(_NO_TE, masked_softmax_fusion=False, gradient_accumulation_fusion=False, apply_rope_fusion=False)
    copy.set(_NO_TE, moe_permute_fusion=False, moe_enable_deepep=False, use_precision_aware_optimizer=False)
    copy.set(_NO_TE, fp8_format=None, fp8_recipe=None, fp8_param_gather=False)
    copy.set(_NO_TE, cross_entropy_fusion_impl="native")
    if copy.get("moe_token_dispatcher_type") == "flex":
        copy.set(_NO_TE, moe_token_dispatcher_type="alltoall")
    if job.device == "cpu":
        copy.set(CPU, ddp_backend="gloo", moe_shared_expert_overlap=False, optimizer_cpu_offload=False)
    recipe = job.recipe
    copy.set(SAME_BATCH, packing=False, micro_batch_size=recipe.micro_batch_size)
    copy.set(SAME_BATCH, global_batch_size=recipe.microbatches * recipe.micro_batch_size)
    _layout(copy, job)


def _padding_free(copy: Copy, job: Job) -> None:
    """It stays on if it is on in the user's own run. The recipe's own rows are drawn without it."""
    if job.draw_to:
        copy.keys["padding_free"] = False
    elif copy.get("attention_backend") == "unfused":
        copy.set(_UNFUSED, padding_free=False)
    elif str(copy.get("packing")).lower() == "true":
        copy.set(SAME_BATCH, padding_free=True)


def _resume(copy: Copy, job: Job) -> None:
    """Each process of a run that resumes gets the recipe's own keys for saving, or for loading."""
    if job.save_to or job.load_from:  # ms-swift also goes by these when it loads
        copy.set(RESUME, no_save_optim=False, no_save_rng=False)
    if job.save_to:
        copy.keys |= {"output_dir": str(job.save_to), "add_version": False, "save_steps": job.last_step}
        copy.set(RESUME, save_safetensors=False)
    if job.load_from:
        copy.keys |= {"mcore_model": str(job.load_from / f"checkpoint-{job.first_step - 1}")}
        copy.set(RESUME, finetune=False, no_load_optim=False, no_load_rng=False)


def is_half_precision(copy: Copy, config: dict[str, Any]) -> bool:
    dtype = copy.get("torch_dtype") or config.get("dtype") or config.get("torch_dtype")
    return bool(copy.get("bf16") or copy.get("fp16") or dtype in ("bfloat16", "float16"))


def _precision(copy: Copy, job: Job) -> None:
    if job.dtype == "bfloat16":
        # Without a GPU, ms-swift's own choice of dtype is float32.
        copy.set(CPU if job.device == "cpu" else PRECISION, torch_dtype="bfloat16")
        copy.set(PRECISION, bf16=True, **({"fp16": False} if copy.get("fp16") else {}))
        return
    copy.set(LIFT if job.lift else PRECISION, torch_dtype="float32", bf16=False, fp16=False)
    if job.lift:  # it rounds its gradient to bf16 in any precision
        copy.set(LIFT, cross_entropy_loss_fusion=False)


def _layout(copy: Copy, job: Job) -> None:
    parallel = job.parallel
    copy.set(LAYOUT, tensor_model_parallel_size=parallel.tp, expert_model_parallel_size=parallel.ep)
    copy.set(LAYOUT, pipeline_model_parallel_size=parallel.pp)
    copy.set(LAYOUT, virtual_pipeline_model_parallel_size=parallel.vpp if parallel.vpp > 1 else None)
    copy.set(LAYOUT, expert_tensor_parallel_size=1, context_parallel_size=parallel.cp)
    if parallel.tp > 1:
        copy.set(LAYOUT, sequence_parallel=parallel.sp)
    if parallel.cp > 1:
        copy.set(_NO_TE, cp_comm_type="all_gather")
    if parallel.pp == 1:
        copy.set(LAYOUT, decoder_first_pipeline_num_layers=None, decoder_last_pipeline_num_layers=None)
        copy.set(LAYOUT, pipeline_model_parallel_layout=None)
    copy.set(_NO_FSDP, use_megatron_fsdp=False)
