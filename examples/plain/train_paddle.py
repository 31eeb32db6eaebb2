"""The model of train_torch.py on Paddle, with other names, fused and transposed weights, and flat tokens.

It makes its own weights and data. ALIGN_STEPS sets the number of steps, and FAULT seeds one of FAULTS in layer 1.
"""

import os
import sys

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

VOCAB, WIDTH, HEADS, INNER, EXPERTS, TOP_K, LAYERS = 50, 24, 3, 20, 4, 2, 2
HEAD = WIDTH // HEADS
FAULTS = ("epsilon", "rope", "gelu", "experts")
FAULT = os.environ.get("FAULT", "")
if FAULT not in ("", *FAULTS):
    sys.exit(f"FAULT must be one of {', '.join(FAULTS)}")
rng = np.random.default_rng(0)


def draw(*shape):
    return rng.normal(0, 0.2, shape).astype("float32")


def assign(parameter, values):
    parameter.set_value(paddle.to_tensor(np.ascontiguousarray(values)).astype(parameter.dtype))


def linear(weight):
    """`weight` is [out, in], and Paddle stores [in, out]."""
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias_attr=False)
    assign(layer.weight, weight.T)
    return layer


def apply_rope(x, base):
    """`x` is [batch, position, head, channel]."""
    angles = np.outer(np.arange(x.shape[1]), base ** -np.linspace(0, 1, HEAD // 2, endpoint=False))[:, None]
    cos, sin = (paddle.to_tensor(wave(angles)).astype(x.dtype) for wave in (np.cos, np.sin))
    first, second = x.chunk(2, axis=-1)
    return paddle.concat([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Norm(nn.Layer):
    def __init__(self, eps=1e-5):
        super().__init__()
        self.scale = self.create_parameter([WIDTH], default_initializer=nn.initializer.Constant(1.0))
        self.eps = eps

    def forward(self, x):
        return x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * self.scale


class SelfAttention(nn.Layer):
    def __init__(self, fault):
        super().__init__()
        by_head = np.stack([draw(HEADS, HEAD, WIDTH) for _ in "qkv"], axis=1)
        self.qkv, self.proj = linear(by_head.reshape(-1, WIDTH)), linear(draw(WIDTH, WIDTH))
        self.base = 200.0 if fault == "rope" else 100.0

    def forward(self, x):
        batch, length, _ = x.shape
        q, k, v = self.qkv(x).reshape([batch, length, HEADS, 3 * HEAD]).chunk(3, axis=-1)
        q, k, v = (each.transpose([0, 2, 1, 3]) for each in (apply_rope(q, self.base), apply_rope(k, self.base), v))
        scores = paddle.matmul(q, k, transpose_y=True) * paddle.to_tensor(np.array(HEAD**-0.5)).astype(x.dtype)
        scores = scores + paddle.triu(paddle.full([length, length], -1e4, x.dtype), 1)
        return self.proj((F.softmax(scores) @ v).transpose([0, 2, 1, 3]).reshape(x.shape))


class FeedForward(nn.Layer):
    def __init__(self, fault):
        super().__init__()
        self.fc1, self.fc2 = linear(draw(2 * INNER, WIDTH)), linear(draw(WIDTH, INNER))
        self.activation = F.gelu if fault == "gelu" else F.silu

    def forward(self, x):
        gate, up = self.fc1(x).chunk(2, axis=-1)
        return self.fc2(self.activation(gate) * up)


class Sparse(nn.Layer):
    def __init__(self, fault):
        super().__init__()
        self.gating = linear(draw(EXPERTS, WIDTH))
        experts = [FeedForward(fault if number == 2 else "") for number in range(EXPERTS)]
        self.ffn = nn.LayerList([experts[1], experts[0], *experts[2:]] if fault == "experts" else experts)

    def forward(self, x):
        tokens = x.reshape([-1, WIDTH])
        weights, chosen = paddle.topk(F.softmax(self.gating(tokens)), TOP_K)
        shares = (((chosen == number).astype(x.dtype) * weights).sum(-1, keepdim=True) for number in range(EXPERTS))
        return sum(share * expert(tokens) for share, expert in zip(shares, self.ffn, strict=True)).reshape(x.shape)


class DecoderLayer(nn.Layer):
    def __init__(self, fault):
        super().__init__()
        self.ln_a, self.mixer = Norm(), SelfAttention(fault)
        self.ln_b, self.sparse = Norm(1e-3 if fault == "epsilon" else 1e-5), Sparse(fault)

    def forward(self, x):
        x = x + self.mixer(self.ln_a(x))
        return x + self.sparse(self.ln_b(x))


class Network(nn.Layer):
    def __init__(self):
        super().__init__()
        self.wte = nn.Embedding(VOCAB, WIDTH)
        assign(self.wte.weight, draw(VOCAB, WIDTH))
        self.h = nn.LayerList([DecoderLayer(FAULT if number == 1 else "") for number in range(LAYERS)])
        self.ln_f, self.logits = Norm(), linear(draw(VOCAB, WIDTH))

    def forward(self, ids):
        x = self.wte(ids)
        for layer in self.h:
            x = layer(x)
        return self.logits(self.ln_f(x))


network = Network()
optimizer = paddle.optimizer.AdamW(1e-2, 0.9, 0.95, 1e-6, network.parameters(), weight_decay=0.1)
for step in range(1, int(os.environ.get("ALIGN_STEPS", 3)) + 1):
    tokens = paddle.to_tensor(rng.integers(VOCAB, size=(2, 12)))
    loss = F.cross_entropy(network(tokens[:, :-1]), tokens[:, 1:])
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    print(f"step {step}: loss {loss.item():.6f}")
