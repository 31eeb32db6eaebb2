"""`train_pipe.py MODEL RANKS [fault]`: a user's trainer on Paddle's pipeline, or on one rank without it."""

import os
import subprocess
import sys
import zlib

from alignment.launch.agents import loopback
from alignment.launch.agents.orders import LOOPBACK, Orders

KIND, RANKS, IS_FAULTY = sys.argv[1], int(sys.argv[2]), "fault" in sys.argv
VOCABULARY, WIDTH, MICROBATCHES = 48, 16, 6

if RANKS > 1 and "PADDLE_TRAINER_ID" not in os.environ:
    with loopback.reserved_port() as port:
        orders = Orders([], "paddle", "cpu", "", LOOPBACK, port, RANKS, 1)
        variables = (os.environ | orders.rank_variables(rank) | {"GLOO_SOCKET_IFNAME": "lo"} for rank in range(RANKS))
        ranks = [subprocess.Popen([sys.executable, *sys.argv], env=each) for each in variables]
        sys.exit(max(abs(each.wait()) for each in ranks))

import numpy as np  # noqa: E402
import paddle  # noqa: E402
from paddle import nn  # noqa: E402
from paddle.distributed import fleet  # noqa: E402
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer, SharedLayerDesc  # noqa: E402

from alignment.reference import distributed  # noqa: E402


def fill(tensor, name):
    values = np.random.default_rng(zlib.crc32(name.encode())).normal(size=tensor.shape, scale=0.3)
    tensor.set_value(values.astype("float32"))


class Table(nn.Layer):
    """The embedding at one end of the model, and the head at the other."""

    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter([VOCABULARY, WIDTH])
        fill(self.weight, "table")

    def forward(self, given):
        if isinstance(given, tuple):
            return paddle.matmul(given[0], self.weight, transpose_y=True), given[1]
        x = nn.functional.embedding(given, self.weight)
        return x, x.square().mean()


class Block(nn.Layer):
    """It passes on a penalty too, which is one number."""

    def __init__(self, number):
        super().__init__()
        self.number, self.linear = number, nn.Linear(WIDTH, WIDTH, bias_attr=False)
        fill(self.linear.weight, str(number))

    def forward(self, given):
        x, penalty = given
        change = self.linear(x).tanh()
        factor = 1.001 if IS_FAULTY and self.number in (2, 3) else 1
        return x + change * factor, penalty + change.square().mean()


def toy_loss(result, labels):
    return nn.functional.cross_entropy(result[0], labels) + 0.1 * result[1]


def toy():
    """Each rank has two virtual stages, for which Paddle needs three ranks."""
    layers = [
        SharedLayerDesc("table", Table),
        *(LayerDesc(Block, n) for n in range(6)),
        SharedLayerDesc("table", Table),
    ]
    topology = fleet.get_hybrid_communicate_group().topology()
    return PipelineLayer(layers, None, topology, toy_loss, "layer:Block", num_virtual_pipeline_stages=min(RANKS, 2))


def llama():
    from paddleformers.transformers.llama import modeling

    sizes = {"hidden_size": WIDTH, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 4}
    config = modeling.LlamaConfig(vocab_size=VOCABULARY, tie_word_embeddings=True, pad_token_id=None, **sizes)
    config.fuse_rms_norm, config._attn_implementation, config.use_cache = False, "eager", False
    config.pipeline_model_parallel_size = RANKS
    model = (modeling.LlamaForCausalLMPipe if RANKS > 1 else modeling.LlamaForCausalLM)(config)
    for name, tensor in model.state_dict().items():
        fill(tensor, name.replace("lm_head", "model.embed_tokens"))
    return model


def start():
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "pp_degree": RANKS}
    strategy.pipeline_configs = {"accumulate_steps": MICROBATCHES, "micro_batch_size": 2}
    if RANKS > 1:
        if paddle.distributed.get_rank() == 0:
            loopback.open_paddle_store(loopback.listen(int(os.environ["PADDLE_MASTER"].rpartition(":")[2])))
        distributed.one_gloo_communicator()
    fleet.init(is_collective=True, strategy=strategy)
    distributed.pipeline_on_cpu()


def train(model):
    optimizer = paddle.optimizer.SGD(0.5, parameters=model.parameters())
    if is_pipeline := isinstance(model, PipelineLayer):
        engine, optimizer = fleet.distributed_model(model), fleet.distributed_optimizer(optimizer)
    for ids, labels in np.random.default_rng(0).integers(VOCABULARY, size=(2, 2, MICROBATCHES, 2, 6)):
        labels[0, 0, :4] = -100
        ids, labels = (list(map(paddle.to_tensor, each)) for each in (ids, labels))
        if KIND == "llama":
            causal = paddle.to_tensor(np.tril(np.ones((2, 1, 6, 6))))
            ids = [(each, causal.clone()) for each in ids] if is_pipeline else ids
        if is_pipeline:
            engine.train_batch(zip(ids, labels, strict=True), optimizer)
            continue
        for given, wanted in zip(ids, labels, strict=True):
            (model(input_ids=given, labels=wanted)[0] / MICROBATCHES).backward()
        optimizer.step()
        optimizer.clear_grad()


start()
train({"toy": toy, "llama": llama}[KIND]())
if RANKS > 1:
    paddle.distributed.barrier()
