"""`train_toy.py LAYOUT`: a toy with PaddleFleet's habits, on Paddle's real pipeline, sharding and sequence parallel.

It writes one dump for each variant, and the message of each refusal to `LAYOUT.RANK.json`.
"""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerSpec, NoPipelineParallel
from paddle.distributed.fleet.utils import mix_precision_utils, sequence_parallel_utils, tensor_fusion_helper
from paddlefleet.parts import GPTModel, LanguageLoss

import alignment
from alignment.capture.frameworks import paddle_hooks
from alignment.launch.agents import loopback
from alignment.patches.registry import wrap
from alignment.reference import distributed
from alignment.reference.mesh import ALONE, Ranks
from alignment.spec.capture import CaptureOptions

# The head is large enough that a rank's slice of the sharded buffer ends inside it.
VOCABULARY, WIDTH, EXPERTS = 200, 8, 4
RANK = dist.get_rank()
NUDGES = []  # factors on the next updates of a master weight


def weight(layer, seed, *shape, part=slice(None)):
    values = np.random.default_rng(seed).normal(size=shape, scale=0.5).astype("f")[part]
    return layer.create_parameter(values.shape, default_initializer=nn.initializer.Assign(values))


class Table(nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight = weight(self, 0, VOCABULARY, WIDTH)

    def forward(self, ids):
        return nn.functional.embedding(ids, self.weight)


class Embedding(nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.config, self.embedding = config, nn.LayerDict({"embed_tokens": Table()})

    @property
    def embedding_weight(self):
        return self.embedding["embed_tokens"].weight

    def forward(self, given):
        x = self.embedding["embed_tokens"](given["input_ids"])
        if self.config.sequence_parallel:
            x = sequence_parallel_utils.ScatterOp.apply(x.transpose([1, 0, 2]).contiguous())
        return {"hidden_states": x}


class Gate(nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight = weight(self, 1, EXPERTS, WIDTH)

    def forward(self, x):
        return paddle.matmul(x, self.weight, transpose_y=True)


class Stacked(nn.Layer):
    def __init__(self, ours):
        super().__init__()
        self.weight1 = weight(self, 2, EXPERTS, WIDTH, 6, part=ours)
        self.weight2 = weight(self, 3, EXPERTS, 3, WIDTH, part=ours)

    def forward(self, tokens):
        gate, up = paddle.matmul(tokens, self.weight1).chunk(2, -1)
        return paddle.matmul(nn.functional.silu(gate) * up, self.weight2)


class MoE(nn.Layer):
    def __init__(self, ep):
        super().__init__()
        self.ep, self.moe_rank, count = ep, ep.rank, EXPERTS // ep.size
        self.ours = slice(ep.rank * count, (ep.rank + 1) * count)
        self.gate, self.grouped_gemm_experts = Gate(), Stacked(self.ours)

    def forward(self, x):
        ep, flat = self.ep, x.flatten(0, 1)
        tokens, scores = (ep.share(ep.gather(each, 0)) for each in (flat, nn.functional.sigmoid(self.gate(flat))))
        total = (self.grouped_gemm_experts(tokens) * scores.T[self.ours].unsqueeze(-1)).sum(0)
        return ep.scatter(ep.sum(total), 0).reshape(x.shape)


class Block(nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.mlp = MoE(config.ep)

    def forward(self, given):
        return {"hidden_states": given["hidden_states"] + self.mlp(given["hidden_states"])}


class Head(nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.config, self.weight = config, weight(self, 4, VOCABULARY, WIDTH)
        if config.narrow_head:
            self.to(dtype="bfloat16")

    @property
    def embedding_weight(self):
        return self.weight

    def forward(self, given):
        x = given["hidden_states"]
        if self.config.sequence_parallel:
            x = sequence_parallel_utils.GatherOp.apply(x).transpose([1, 0, 2])
        return paddle.matmul(x, self.weight.astype("float32"), transpose_y=True)


@wrap(paddle._C_ops, "sgd_")
def step_with_master(kernel, parameter, rate, grad, master, *rest):
    """The CPU's kernel takes no master weight."""
    if master is None:
        return kernel(parameter, rate, grad, master, *rest)
    kernel(master, rate, grad * (NUDGES.pop() if NUDGES else 1), None, False)
    return parameter.copy_(master.astype(parameter.dtype), True)


def build(*, own_loss=True, ep=ALONE, stages=1, **settings):
    config = SimpleNamespace(**{"ep": ep, "sequence_parallel": False, "narrow_head": False} | settings)
    layers = [("model", Embedding), ("model.layers.0", Block), ("model.lm_head", Head)]
    if stages > 1:
        layers[-1] = "model.shared_head", Head
    specs = [(prefix, LayerSpec(layer, {"config": config})) for prefix, layer in layers]
    return GPTModel(config, specs, LanguageLoss(own_loss), stages)


def train(out, model, *, shape=(2, 4), fault=1.0, isolate=None):
    """Three steps of two microbatches. `out` is None for a run that is not captured."""
    strategy, groups = fleet.fleet._user_defined_strategy, fleet.get_hybrid_communicate_group()
    replicas, place = groups.get_sharding_parallel_world_size(), groups.get_sharding_parallel_rank()
    strategy.pipeline_configs = {"accumulate_steps": 2 // replicas, "micro_batch_size": shape[0]}
    mix_precision_utils.MixPrecisionLayer(model, dtype="bfloat16")
    clip = nn.ClipGradByGlobalNorm(0.25)
    optimizer = paddle.optimizer.SGD(0.5, parameters=model.parameters(), grad_clip=clip, multi_precision=True)
    optimizer = fleet.distributed_optimizer(mix_precision_utils.MixPrecisionOptimizer(optimizer))
    if replicas > 1:  # PaddleFormers' trainer logs the norm
        clipper = optimizer._inner_opt._grad_clip
        wrap(clipper, "_global_norm")(lambda sum_up, *parts: (sum_up(*parts), paddle.sqrt(parts[0] + parts[1])))
    schedule = NoPipelineParallel(model, strategy)
    experts = [each for each in model.parameters() if hasattr(each, "color")]

    def steps():
        for batches in np.random.default_rng(5).integers(VOCABULARY, size=(3, 2, 2, *shape)):
            batches[:, 1, 0, 0] = -100
            ours = [map(paddle.to_tensor, each) for each in batches[place::replicas]]
            schedule.forward_backward_pipeline(iter([({"input_ids": ids}, labels) for ids, labels in ours]))
            for each in experts:  # they have the sum over all ranks' microbatches already
                each.main_grad.scale_(1 / replicas)
            model.parameters()[-1].main_grad.scale_(fault)
            optimizer.step()
            optimizer.clear_grad()

    if out is None:
        steps()
    else:
        with alignment.capture_model(model, out, side=out, isolate=isolate):
            steps()
    return [each.numpy().tolist() for each in model.parameters()]


def refusal(attempt):
    try:
        attempt()
    except alignment.AlignError as error:
        return str(error)
    return None


def alone():
    train("alone", build(own_loss=False))
    train("own_loss", build())
    train("masters", build(narrow_head=True))
    train("square", build(), shape=(4, 4))
    return {"in_parts": refusal(lambda: train("in_parts", build(loss_subbatch_sequence_length=2)))}


def sequence_parallel():
    distributed.fleet_layers_over_gloo(Ranks(RANK, 2))
    train("sequence_first", build(sequence_parallel=True))
    train("square_sequence_first", build(sequence_parallel=True), shape=(4, 4))
    two_stages()
    return {}


def two_stages():
    """Each rank runs its own stage, on made-up inputs, as one of two tensor-parallel ranks would."""
    sequence_parallel_utils.all_gather = lambda x: paddle.concat([x, x])
    model, ids = build(stages=2, sequence_parallel=True), paddle.arange(8).reshape([2, 4])
    optimizer = paddle.optimizer.SGD(0.5, parameters=model.parameters())
    given = {"hidden_states": paddle.arange(32.0).reshape([2, 2, WIDTH]) / 32} if RANK else {"input_ids": ids}
    with alignment.capture_model(model, "two_stages"):
        result = model.forward(given)
        (model._loss_fn[0](result, ids) if RANK else result["hidden_states"].sum()).backward()
        optimizer.step()


def reduce_scatter(output, whole, op, group, sync_op):
    """gloo has none. As with NCCL, only the rank's own slice is written."""
    total = whole.clone()
    if group.nranks > 1:
        dist.all_reduce(total, group=group)
    paddle.assign(total.chunk(group.nranks)[max(group.rank, 0)], output)
    return SimpleNamespace(wait=lambda: None)


def with_own_experts():
    model, own_group = build(ep=Ranks(RANK, 2)), [dist.new_group([rank]) for rank in range(2)][RANK]
    for name, each in model.named_parameters():
        if "experts" in name:
            each.color = {"color": "moe_expert", "group": own_group}
    return model


def sharded():
    dist.reduce_scatter, tensor_fusion_helper.get_current_device_type = reduce_scatter, lambda: "gpu"
    settings = fleet.fleet._user_defined_strategy.hybrid_configs["sharding_configs"]
    settings.use_reduce_avg = False
    train("by_parameters", build())
    settings.split_param = True
    facts = {"unchanged": train("by_slices", build()) == train(None, build())}
    train("own_experts", with_own_experts())
    train("sliced_masters", build(narrow_head=True))
    train("fault", build(narrow_head=True), fault=1.5 if RANK else 1.0, isolate="masters")
    NUDGES.append(2)
    train("one_wrong_update", build(narrow_head=True), isolate="masters")
    facts["lift"] = refusal(lambda: paddle_hooks.stack_of(build(), CaptureOptions(out="")).lift())
    stage2 = object.__new__(fleet.meta_parallel.sharding.group_sharded_stage2.GroupShardedStage2)
    facts["stage2"] = refusal(lambda: paddle_hooks.stack_of(stage2, CaptureOptions(out="")))
    return facts


def start(degrees):
    if dist.get_world_size() > 1:
        if RANK == 0:
            loopback.open_paddle_store(loopback.listen(int(os.environ["PADDLE_MASTER"].rpartition(":")[2])))
        distributed.one_gloo_communicator()
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, **degrees}
    fleet.init(is_collective=True, strategy=strategy)


if __name__ == "__main__":
    layout = sys.argv[1]
    start({"alone": {}, "sharded": {"sharding_degree": 2}, "sequence_parallel": {"mp_degree": 2}}[layout])
    Path(f"{layout}.{RANK}.json").write_text(json.dumps(globals()[layout]()))
