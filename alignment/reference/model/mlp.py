"""The dense MLP and the mixture of experts."""

from __future__ import annotations

from collections.abc import Iterator

import paddle
import paddle.nn.functional as F
from paddle import nn

from alignment.errors import AlignError
from alignment.reference.mesh import Mesh
from alignment.reference.model.balance import Balance
from alignment.reference.model.config import Config
from alignment.reference.model.context import Context
from alignment.reference.model.functions import chosen, hide, top_k
from alignment.reference.model.linear import blank, column, row, summed_over


class MLP(nn.Layer):
    """SwiGLU. On each rank, `up_gate_proj` holds the gate's channels first."""

    def __init__(self, mesh: Mesh, hidden: int, width: int) -> None:
        super().__init__()
        self.up_gate_proj = column(mesh, hidden, 2 * width)
        self.down_proj = row(mesh, width, hidden)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return self.down_proj(self.activate(self.up_gate_proj(x)))

    def activate(self, fused: paddle.Tensor) -> paddle.Tensor:
        gate, up = fused.chunk(2, -1)
        return F.silu(gate) * up


class Expert(MLP):
    """Whole on its rank. It takes `[tokens, hidden]`, and applies the routing weights before `down_proj`."""

    def __init__(self, hidden: int, width: int) -> None:
        super().__init__(Mesh(), hidden, width)
        for parameter in self.parameters():
            parameter.is_expert = True

    def forward(self, x: paddle.Tensor, weights: paddle.Tensor) -> paddle.Tensor:  # type: ignore[override]
        return self.down_proj(self.weigh(self.activate(self.up_gate_proj(x)), weights))

    def weigh(self, x: paddle.Tensor, weights: paddle.Tensor) -> paddle.Tensor:
        return (x.astype(weights.dtype) * weights.unsqueeze(-1)).astype(x.dtype)


class Experts(nn.Layer):
    """This rank's experts, under their global numbers. Each rank sees all tokens of its expert-parallel group."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.ep, self.uneven = config.mesh.ep, config.packing and config.mesh.ep.size > 1
        count = config.architecture.experts // self.ep.size
        self.numbers = range(self.ep.rank * count, (self.ep.rank + 1) * count)
        for number in self.numbers:
            self.add_sublayer(str(number), Expert(config.hidden, config.architecture.expert_size))

    def __getitem__(self, number: int) -> Expert:
        return getattr(self, str(number))

    def __iter__(self) -> Iterator[Expert]:
        return (self[number] for number in self.numbers)

    def forward(self, x: paddle.Tensor, weights: paddle.Tensor, choice: paddle.Tensor) -> paddle.Tensor:
        if not self.uneven:
            return self.route(x, weights, choice)
        # Packed rows differ in length, and ranks gather equal pieces. The tokens that fill them choose no expert.
        length = x.shape[1]
        more = int(self.ep.gather(paddle.to_tensor([length]), axis=0).max()) + 1 - length
        filled = (
            paddle.concat([each, paddle.full([1, more, each.shape[2]], value, each.dtype)], 1)
            for each, value in ((x, 0), (weights, 0), (choice, -1))
        )
        return self.route(*filled)[:, :length]

    def route(self, x: paddle.Tensor, weights: paddle.Tensor, choice: paddle.Tensor) -> paddle.Tensor:
        ep = self.ep
        tokens, weights = (ep.share(ep.gather(each.flatten(0, 1), axis=0)) for each in (x, weights))
        routed = chosen(ep.gather(choice.flatten(0, 1), axis=0), weights.shape[-1])
        total = paddle.zeros_like(tokens)
        # An idle expert runs too, on no tokens: all ranks must build the same graph, or their collectives cross.
        for number in self.order():
            rows = routed[:, number].nonzero().flatten()
            result = self[number](paddle.gather(tokens, rows), paddle.gather(weights[:, number], rows))
            total = paddle.index_add(total, rows, 0, result)
        return ep.scatter(ep.sum(total), axis=0).reshape(x.shape)

    def order(self) -> list[int]:
        """The order in which the experts' results are added up."""
        return list(self.numbers)


class ExpertChoice(nn.Layer):
    """The top `k` experts from the best `kept_groups` groups. As in Megatron, a group counts its share of `k`."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.k, self.groups, self.kept_groups = config["num_experts_per_tok"], config["n_group"], config["topk_group"]
        experts = config.architecture.experts
        if experts % self.groups or not 0 < self.kept_groups <= self.k <= experts // self.groups * self.kept_groups:
            groups = f"n_group {self.groups}, topk_group {self.kept_groups}"
            raise AlignError(f"config.json: cannot choose {self.k} of {experts} experts with {groups}")

    def forward(self, scores: paddle.Tensor) -> paddle.Tensor:
        if self.kept_groups < self.groups:
            grouped = scores.reshape([0, 0, self.groups, -1])
            strength = grouped.topk(self.k // self.kept_groups)[0].sum(-1)
            kept = chosen(top_k(strength, self.kept_groups), self.groups)
            scores = hide(grouped, kept.unsqueeze(-1)).flatten(2)
        return top_k(scores, self.k)


class Router(nn.Layer):
    """Sigmoid scores in float32. The bias takes part in the choice, and not in the weights."""

    def __init__(self, config: Config) -> None:
        super().__init__(dtype=paddle.get_default_dtype())
        experts = config.architecture.experts
        self.weight = self.create_parameter([experts, config.hidden], blank())
        self.register_buffer("e_score_correction_bias", paddle.zeros([experts], "float32"))
        self.topk = ExpertChoice(config)
        self.normalize = config["norm_topk_prob"] and self.topk.k > 1
        self.route_scale = config["routed_scaling_factor"]
        self.balance = Balance(config) if config.aux_loss_weight or config.router_bias_update_rate else None

    def forward(self, x: paddle.Tensor, context: Context | None = None) -> tuple[paddle.Tensor, paddle.Tensor]:
        """Weights `[batch, sequence, experts]`, zero where unchosen, and the choice `[batch, sequence, k]`."""
        scores = F.sigmoid(paddle.matmul(x.astype("float32"), self.weight.astype("float32"), transpose_y=True))
        choice = self.topk(scores.detach() + self.e_score_correction_bias.astype("float32"))
        if self.balance is not None:
            self.balance(scores, choice, context)
        return self.weigh(scores, choice), choice

    def weigh(self, scores: paddle.Tensor, choice: paddle.Tensor) -> paddle.Tensor:
        weights = scores * chosen(choice, scores.shape[-1]).astype(scores.dtype)
        if self.normalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return weights * self.route_scale


class MoE(nn.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.gate = summed_over(config.mesh.sp, Router(config))
        self.experts = Experts(config)
        shared_width = config.architecture.expert_size * config.architecture.shared_experts
        self.shared_experts = MLP(config.mesh, config.hidden, shared_width) if shared_width else None

    def forward(self, x: paddle.Tensor, *context: Context) -> paddle.Tensor:
        """Only a block that balances its experts is given the context."""
        routed = self.experts(x, *self.gate(x, *context))
        return routed if self.shared_experts is None else routed + self.shared_experts(x)


def update_router_biases(model: nn.Layer) -> None:
    """Once a step, after its last microbatch."""
    for layer in model.sublayers():
        if isinstance(layer, Router) and layer.balance is not None and layer.balance.rate:
            layer.balance.update(layer.e_score_correction_bias)
