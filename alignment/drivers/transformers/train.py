"""Training a transformers model as the library ships it. Its differences from other stacks are there to be found."""

from __future__ import annotations

import torch

from alignment.capture.recorder import Recorder
from alignment.capture.torch_adapter import TorchAdapter, dtype_name
from alignment.capture.torch_lift import lift
from alignment.drivers import torch_runtime
from alignment.drivers.anchors import print_anchors
from alignment.drivers.session import apply_user_patch, recording, steps
from alignment.drivers.transformers.taps import attach_taps
from alignment.drivers.transformers.update import Update
from alignment.errors import AlignError
from alignment.pairing.sites import BATCH_FIRST, Site
from alignment.patches.torch_topk import stable_topk
from alignment.reference.architecture import Architecture
from alignment.spec.job import IGNORED_LABEL, Batch, Job

with torch_runtime.importing():
    import transformers.modeling_layers  # noqa: F401  (most of what any model's own module imports)
    from transformers import AutoModelForCausalLM

_DTYPES = {"lifted": torch.float64, "float32": torch.float32, "bfloat16": torch.bfloat16}


def train(job: Job) -> None:
    if job.options:
        raise AlignError(f"sides.{job.side}.options: the transformers backend takes none; found {min(job.options)}")
    torch_runtime.configure(job)
    model = _load(job)
    apply_user_patch(job, model)
    multiple = job.recipe.pad_multiple or 1
    info = torch_runtime.facts(job.device) | {"padded_length": job.step_batches(1, multiple)[0].input_ids.shape[1]}
    with recording(job, TorchAdapter(), info) as recorder:
        attach_taps(model, recorder, stable_topk if job.use_accuracy_compatible else torch.topk)
        update = Update(model, job.recipe, recorder)
        for step in steps(job, recorder):
            _step(model, job.step_batches(step, multiple), update, recorder)


def _load(job: Job) -> torch.nn.Module:
    if job.lifted:
        lift()
    model, report = AutoModelForCausalLM.from_pretrained(
        job.checkpoint,
        dtype=_DTYPES[job.precision],
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    if report["missing_keys"]:
        raise AlignError(f"{job.checkpoint}: transformers needs {min(report['missing_keys'])}, which it lacks")
    architecture = Architecture(job.config())
    if unused := [name for name in report["unexpected_keys"] if not architecture.why_skipped(name)]:
        raise AlignError(f"{job.checkpoint}: transformers has no place for the tensor {min(unused)}")
    if job.lifted:
        model.double()  # the loader's threads are not lifted, and they keep the router's bias in float32
    return model.to(job.device).train()


def _step(model: torch.nn.Module, batches: list[Batch], update: Update, recorder: Recorder) -> None:
    update.record_weights()
    sums = []
    for micro, batch in enumerate(batches):
        recorder.micro = micro
        loss = _summed_loss(model, batch, recorder)
        loss.backward()
        update.accumulate()
        sums.append(loss.detach())
    labels = max(1, sum(int((batch.labels != IGNORED_LABEL).sum()) for batch in batches))
    mean = torch.stack(sums).sum() / labels
    recorder.scalar("loss", "loss", mean.item(), dtype_name(mean))
    update.step(labels)


def _summed_loss(model: torch.nn.Module, batch: Batch, recorder: Recorder) -> torch.Tensor:
    ids, labels, positions, _ = (
        recorder.observe("batch", torch.from_numpy(array).to(model.device), Site(name, name, BATCH_FIRST))
        for name, array in batch._asdict().items()
    )
    logits = model(input_ids=ids, position_ids=positions, use_cache=False).logits.float()
    losses = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), labels.flatten(), ignore_index=IGNORED_LABEL, reduction="none"
    )
    per_token = recorder.tap("output", losses.view_as(labels), Site("loss.per_token", "cross_entropy", BATCH_FIRST))
    print_anchors(0, per_token.detach().cpu().numpy(), labels.cpu().numpy())
    return (per_token * (labels != IGNORED_LABEL)).sum()
