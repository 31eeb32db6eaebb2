"""A small mixture-of-experts transformer of no library, trained on Torch. train_paddle.py is its like.

It makes its own weights and data. ALIGN_STEPS sets the number of steps.
"""

import os

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

VOCAB, WIDTH, HEADS, INNER, EXPERTS, TOP_K, LAYERS = 50, 24, 3, 20, 4, 2, 2
HEAD = WIDTH // HEADS
rng = np.random.default_rng(0)


def draw(*shape):
    return torch.from_numpy(rng.normal(0, 0.2, shape).astype("float32"))


def linear(inputs, outputs):
    layer = nn.Linear(inputs, outputs, bias=False)
    with torch.no_grad():
        layer.weight.copy_(draw(outputs, inputs))
    return layer


def apply_rope(x):
    """`x` is [batch, head, position, channel]."""
    angles = np.outer(np.arange(x.shape[2]), 100.0 ** -np.linspace(0, 1, HEAD // 2, endpoint=False))
    cos, sin = (torch.from_numpy(wave(angles)).to(x.dtype) for wave in (np.cos, np.sin))
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class RMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(WIDTH)), 1e-5

    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * self.weight


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        batch, length, _ = x.shape
        q, k, v = (f(x).view(batch, length, HEADS, HEAD).transpose(1, 2) for f in (self.query, self.key, self.value))
        scores = apply_rope(q) @ apply_rope(k).transpose(2, 3) * HEAD**-0.5
        scores = scores + torch.full((length, length), -1e4, dtype=x.dtype).triu(1)
        return self.out((scores.softmax(-1) @ v).transpose(1, 2).reshape(x.shape))


class Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = linear(WIDTH, INNER), linear(WIDTH, INNER), linear(INNER, WIDTH)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Mixture(nn.Module):
    """Every expert sees every token, and the router's choice weighs the results."""

    def __init__(self):
        super().__init__()
        self.router = linear(WIDTH, EXPERTS)
        self.experts = nn.ModuleList(Expert() for _ in range(EXPERTS))

    def forward(self, x):
        weights, chosen = torch.topk(self.router(x).softmax(-1), TOP_K)
        shares = ((chosen == number).to(x.dtype).mul(weights).sum(-1, keepdim=True) for number in range(EXPERTS))
        return sum(share * expert(x) for share, expert in zip(shares, self.experts, strict=True))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attention, self.norm2, self.moe = RMSNorm(), Attention(), RMSNorm(), Mixture()

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.moe(self.norm2(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding.from_pretrained(draw(VOCAB, WIDTH), freeze=False)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm, self.head = RMSNorm(), linear(WIDTH, VOCAB)

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


model = Model()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, betas=(0.9, 0.95), eps=1e-6, weight_decay=0.1)
for step in range(1, int(os.environ.get("ALIGN_STEPS", 3)) + 1):
    tokens = torch.from_numpy(rng.integers(VOCAB, size=(2, 12)))
    loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.6f}")
