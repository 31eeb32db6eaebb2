"""What has to change in a recipe for `paddleformers-cli train`."""

from __future__ import annotations

from pathlib import Path

from alignment.drivers.recipes.copy import CPU, LAYOUT, LIFT, PRECISION, SAME_BATCH, SHORT_RUN, Copy
from alignment.spec.job import Job

_FOLDERS = ("logging_dir", "output_signal_dir", "metrics_output_path", "packed_idx_cache_dir", "data_cache")
_SIZES = ("tensor_model", "pipeline_model", "expert_model", "context", "sharding", "data")


def adapt(copy: Copy, job: Job) -> None:
    copy.keys |= {"model_name_or_path": job.checkpoint, "output_dir": str(Path(job.out).parent / "output")}
    copy.set(SHORT_RUN, do_eval=False, evaluation_strategy="no", save_strategy="no", report_to=["none"])
    copy.set(SHORT_RUN, pre_alloc_memory=None, load_best_model_at_end=None, **dict.fromkeys(_FOLDERS))
    if job.dtype == "bfloat16":
        copy.set(PRECISION, compute_type="bf16")
    else:
        copy.set(LIFT if job.lift else PRECISION, compute_type="float32", fp16_opt_level="O1", amp_master_grad=False)
    if job.device == "cpu":
        copy.set(CPU, device="cpu", fa_version=None, fp8=None, tensorwise_offload_optimizer=False, offload_optim=False)
    if job.device == "cpu" or job.lift:  # the fused kernels need a GPU, and have no float64
        fused = [key for key, value in copy.keys.items() if key.startswith(("fuse_", "use_fused_")) and value is True]
        reason = CPU if job.device == "cpu" else LIFT
        copy.set(reason, _attn_implementation="eager", apply_rope_fusion=False, **dict.fromkeys(fused, False))
    recipe = job.recipe
    copy.set(SAME_BATCH, packing=False, padding_free=False, per_device_train_batch_size=recipe.micro_batch_size)
    copy.set(LAYOUT, gradient_accumulation_steps=recipe.microbatches, sequence_parallel=False, sharding=None)
    sizes = [f"{name}_parallel_size" for name in (*_SIZES, "virtual_pipeline_model")]
    copy.set(LAYOUT, use_expert_parallel=False, **{key: None for key in sizes if copy.get(key) != 1})
    copy.set(LAYOUT, distributed_dataloader=None, stage1_overlap=None, split_param=None)
