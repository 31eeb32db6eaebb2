"""What loop_torch.py computes, under other names, with another layout and at another gradient scale."""

import sys

import numpy as np
import paddle
from paddle import nn
from paddle.distributed.fleet.meta_parallel import PipelineLayer


class Model(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embed, self.blend, self.head = nn.Embedding(11, 6), nn.Linear(6, 6), nn.Linear(6, 11)
        for seed, (name, parameter) in enumerate(self.named_parameters()):
            order = 1 if name == "embed.weight" else -1
            values = np.random.default_rng(seed).normal(size=parameter.shape[::order]).astype("f")
            parameter.set_value(np.ascontiguousarray(values.T) if order < 0 else values)

    def forward(self, input_ids):
        return self.head(self.blend(self.blend(self.embed(input_ids)).tanh()).tanh())


class Stage(nn.Layer):
    """Like PaddleFleet's layers, it passes a dict."""

    def __init__(self, **layers):
        super().__init__()
        for name, layer in layers.items():
            self.add_sublayer(name, layer)

    def forward(self, state):
        if "input_ids" in state:
            return {"hidden_states": self.embed(state["input_ids"])}
        return self.head(self.mix(self.mix(state["hidden_states"]).tanh()).tanh())


class Pipeline(PipelineLayer):
    """Paddle's pipeline numbers its layers, and its schedule calls `forward` itself."""

    def __init__(self, model):
        paddle.distributed.ParallelEnv._device_id = 0  # a CPU build has none
        super().__init__([Stage(embed=model.embed), Stage(mix=model.blend, head=model.head)], num_stages=1)
        self._pp_to_single_mapping = {name: name.partition(".")[2] for name, _ in self.named_parameters()}

    def __call__(self, ids):
        return self.forward({"input_ids": ids})


def train(model, record=lambda name, tensor: tensor):
    optimizer = paddle.optimizer.SGD(0.125, parameters=model.parameters())
    cross_entropy = nn.functional.cross_entropy  # looked up before the model is first called
    rows = paddle.to_tensor(np.random.default_rng(0).integers(11, size=(6, 2, 5)))
    for step in range(3):
        for ids in rows[2 * step : 2 * step + 2]:
            labels = paddle.concat([ids[:, 1:], paddle.full([2, 1], -100, "int64")], axis=1)
            logits = record("logits", model(ids))
            cross_entropy(logits, labels.unsqueeze(-1), reduction="none").sum().backward()
        for parameter in model.parameters():
            parameter.grad.detach().scale_(1 / 16)
        optimizer.step()
        optimizer.clear_grad()
        model.eval()
        model(rows[0])
        model.train()


if __name__ == "__main__":
    train(Pipeline(Model()) if "pipeline" in sys.argv else Model())
