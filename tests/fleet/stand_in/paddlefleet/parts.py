"""Paddle's real `PipelineLayer`, built from `LayerSpec`s. GLM-5.2's blocks are those of align's reference model."""

from dataclasses import dataclass

import paddle
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc, LayerSpec, PipelineLayer, SharedLayerDesc

from alignment.reference.architecture import Architecture
from alignment.reference.mesh import Mesh
from alignment.reference.model import decoder, linear, norms
from alignment.reference.model.config import Config
from alignment.reference.model.context import Context


class GPTModel(PipelineLayer):
    def __init__(self, config, specs, loss, stages=1):
        """`specs` has each layer's prefix in a checkpoint, and its `LayerSpec`. Two stages tie their weights."""
        paddle.distributed.ParallelEnv._device_id = 0  # a CPU build has none
        self.config, self._pp_to_single_mapping = config, None
        self._prefixes = [prefix for prefix, _ in specs]
        layers = [LayerDesc(spec) for _, spec in specs]
        for end in (0, -1) if stages > 1 else ():
            layers[end] = SharedLayerDesc("embed", specs[end][1], shared_weight_attr="embedding_weight")
        super().__init__(layers, num_stages=stages, loss_fn=loss)

    def _set_pipeline_name_mapping(self):
        shared = str(-self._stage_id)
        steps = {name: name.replace("shared_layers.embed", shared).split(".", 1) for name in self.state_dict()}
        self._pp_to_single_mapping = {name: f"{self._prefixes[int(n)]}.{rest}" for name, (n, rest) in steps.items()}

    def sharded_state_dict(self):
        self._set_pipeline_name_mapping()
        renamed = {self._pp_to_single_mapping[name]: each for name, each in super().sharded_state_dict().items()}
        for name, each in renamed.items():
            each.key = name
        return renamed


def own_cross_entropy(logits, labels):
    """An ignored label counts as token 0, and the caller masks it."""
    picked = logits.take_along_axis(labels.clip(min=0).unsqueeze(-1), -1, broadcast=False).squeeze(-1)
    return logits.logsumexp(-1) - picked


class LanguageLoss(nn.Layer):
    def __init__(self, own):
        super().__init__()
        self.ignored_index = -100
        self.loss_func = own_cross_entropy if own else nn.CrossEntropyLoss(reduction="none")

    def forward(self, logits, labels):
        mask = (labels != self.ignored_index).cast(paddle.float32).reshape([-1])
        return (self.loss_func(logits.cast("float32"), labels).reshape([-1]) * mask).sum() / mask.sum()


@dataclass
class GPTConfig:
    transform_rules = {}
    separate_mtp_headloss = False

    @classmethod
    def from_config(cls, config):
        made = object.__new__(cls)
        vars(made).update(vars(config), checkpoint_config=config.to_dict() | {"quantization_config": None})
        return made


class ModelType:
    encoder_or_decoder = 1


class Embedding(nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.embedding = linear.Embedding(config)

    def forward(self, given):
        return {"hidden_states": self.embedding(given["input_ids"]), "context": Context.of(given["position_ids"])}


class Block(decoder.DecoderLayer):
    def forward(self, given):
        return given | {"hidden_states": super().forward(given["hidden_states"], given["context"])}


class FusedNorm(norms.RMSNorm):
    def forward(self, x):
        return paddle.incubate.nn.functional.fused_rms_norm_ext(x, self.weight, self.eps)[0]


class FinalNorm(nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.norm = FusedNorm(config.hidden, config["rms_norm_eps"])

    def forward(self, given):
        return {"hidden_states": self.norm(given["hidden_states"])}


class Head(nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.weight = self.create_parameter([config["vocab_size"], config.hidden])

    def forward(self, given):
        return paddle.matmul(given["hidden_states"], self.weight, transpose_y=True)


def gpt_builder(provider, **_):
    config = Config(Architecture(provider.checkpoint_config), Mesh())

    def spec(kind, **more):
        return LayerSpec(kind, {"config": config, **more})

    blocks = [(f"model.layers.{number}", spec(Block, layer=number)) for number in range(provider.num_hidden_layers)]
    specs = [("model", spec(Embedding)), *blocks, ("model", spec(FinalNorm)), ("model.lm_head", spec(Head))]
    return GPTModel(provider, specs, LanguageLoss(own=provider.use_accuracy_compatible))


def initialize_fleet(strategy):
    fleet.init(is_collective=True, strategy=strategy)


def get_pipeline_model_parallel_rank():
    return 0
