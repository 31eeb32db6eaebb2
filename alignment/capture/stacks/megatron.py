"""Megatron-Core, with local modules or Transformer Engine's. Its activations are `[sequence, batch, ...]`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.common.language_module.language_module import LanguageModule

from alignment.capture.adapter import Adapter, Call
from alignment.capture.frameworks import megatron_hooks
from alignment.capture.frameworks.megatron_sharding import Shards
from alignment.capture.frameworks.torch_stack import TorchStack
from alignment.capture.slices import like
from alignment.capture.stages import Stages
from alignment.capture.taps import Taps
from alignment.pairing.sites import Split
from alignment.patches.megatron.local_attention import document_sizes
from alignment.spec.model import mtp_loss_name, tokens_ahead
from alignment.spec.token_map import Document, Share, documents_of

if TYPE_CHECKING:
    from alignment.capture.session import Session

_ADDS_BIAS_LATER = re.compile(r"\.(linear_proj|linear_fc[12]|self_attention|mlp|shared_experts)$")


class MegatronStack(TorchStack):
    name_map, untapped = "megatron", r"^(decoder|mtp)$|(core_attention|word_embeddings|position_embeddings)$"
    chunked = takes_shifted_labels = True
    follows_cross_entropy = False

    def __init__(self, root: Any, model: Any, adapter: Adapter) -> None:
        super().__init__(root, model, adapter)
        config = model.config
        self.stage = parallel_state.get_pipeline_model_parallel_rank()
        self.stage_count = config.pipeline_model_parallel_size
        if self.stage_count > 1:
            store = torch.distributed.distributed_c10d._get_default_store()
            self.stages = Stages(store, parallel_state.get_pipeline_model_parallel_last_rank())
        self.data_rank = parallel_state.get_data_parallel_rank()
        self.data_size = parallel_state.get_data_parallel_world_size()
        self.tensor_rank = parallel_state.get_tensor_model_parallel_rank()
        self.tensor_size, self.sequence_parallel = config.tensor_model_parallel_size, config.sequence_parallel
        contiguous = getattr(config, "cp_partition_mode", None) == "contiguous"
        self.context = Share(parallel_state.get_context_parallel_rank(), config.context_parallel_size, contiguous)
        self.backpropagates_sums = config.calculate_per_token_loss and not config.fp16
        self.mtp_layers = getattr(config, "mtp_unroll_steps", None) or getattr(config, "mtp_num_layers", None) or 0
        self._shards = Shards()

    @classmethod
    def fits(cls, model: Any) -> bool:
        return isinstance(model, LanguageModule)

    @property
    def merges(self) -> bool:
        """With whole experts, and unless the model itself decides how to split its rows over ranks."""
        config = self.config
        sliced = config.num_moe_experts and config.expert_tensor_parallel_size > 1
        own_split = any(getattr(config, name, False) for name in ("is_multimodal", "hybrid_context_parallel"))
        return not sliced and not (own_split and self.context.ranks > 1)

    def attach(self, session: Session, taps: Taps) -> None:
        megatron_hooks.follow(session, taps, [*map(mtp_loss_name, range(self.mtp_layers)), "loss"])

    def virtual_stage(self, chunk: int) -> int:
        """Each chunk is a model of its own."""
        return (getattr(self.model, "vp_stage", None) or 0) * self.stage_count + self.stage

    def renumbered(self) -> Mapping[str, str]:
        config, modules = self.config, self.modules
        held = (config.num_moe_experts or 0) // config.expert_model_parallel_size
        first = held * parallel_state.get_expert_model_parallel_rank()

        def layer(found: re.Match[str]) -> str:
            earlier = config.num_layers if found[1] == "mtp" else 0
            return f"{found[1]}.layers.{earlier + modules[found[0]].layer_number - 1}"

        def renumber(name: str) -> str:
            name = re.sub(r"^(decoder|mtp)\.layers\.\d+", layer, name)
            expert = r"(\.local_experts\.|\.experts\.linear_fc[12]\.(?:weight|bias))(\d+)"
            return re.sub(expert, lambda found: f"{found[1]}{first + int(found[2])}", name)

        tensors = (name for name, _ in (*self.model.named_parameters(), *self.model.named_buffers()))
        names = {name: renumber(name) for name in (*modules, *tensors)}
        if self.model.share_embeddings_and_output_weights:  # the last pipeline stage has a copy
            names["output_layer.weight"] = "embedding.word_embeddings.weight"
        return names

    def sharded_side(self, module: Any) -> str | None:
        module = getattr(module, "base_layer", module)  # inside LoRA's wrapper
        mode = getattr(module, "parallel_mode", None)  # Transformer Engine's word
        if isinstance(module, tensor_parallel.ColumnParallelLinear) or mode == "column":
            return None if getattr(module, "gather_output", False) else "output"
        return "input" if isinstance(module, tensor_parallel.RowParallelLinear) or mode == "row" else None

    def shard(self, native: str, tensor: Any) -> Split | None:
        path, _, leaf = native.rpartition(".")
        module = self.modules[path]
        if ".experts." in native or leaf not in ("weight", "bias"):
            return None
        by_rows = isinstance(module, tensor_parallel.VocabParallelEmbedding | tensor_parallel.ColumnParallelLinear)
        axis = {"output": 0, "input": 1}.get("output" if by_rows else self.sharded_side(module) or "")
        return None if axis is None or axis >= tensor.ndim else Split(axis, self.tensor_rank, self.tensor_size)

    def taps(self, kind: str, native: str) -> bool:
        """Transformer Engine puts a norm inside the linear that follows it. Megatron leaves a bias to the caller."""
        module = self.modules[native]
        if kind == "output":
            return not (self.config.add_bias_linear and _ADDS_BIAS_LATER.search(native))
        first = (module, *(getattr(module, child, None) for child in ("linear_qkv", "linear_fc1")))
        return not any(hasattr(each, "layer_norm_weight") for each in first)

    def calls(self, name: str) -> list[tuple[str, str | None]]:
        """MTP calls the embedding after the decoder has, and the head before the decoder does."""
        depths = range(self.mtp_layers if getattr(self.model, "mtp_process", False) else 0)
        layers = [f"model.layers.{self.config.num_layers + depth}" for depth in depths]
        if name == "model.embed_tokens":
            return [(f"{each}.embed_tokens", None) for each in ["model"] * self.model.pre_process + layers]
        heads = [(f"{layer}.shared_head.head", mtp_loss_name(depth)) for depth, layer in enumerate(layers)]
        return [*heads * (name == "lm_head"), *super().calls(name)]

    def routed_sum(self, block: Any) -> tuple[Any, str] | None:
        return block.token_dispatcher, "combine_postprocess"

    def rows(self, call: Call) -> tuple[int, ...]:
        received = getattr(self.model.decoder, "input_tensor", None)
        parts = self.tensor_size if self.sequence_parallel else 1
        return () if received is None else (received.shape[1], received.shape[0] * parts)

    def documents(self, call: Call) -> list[list[Document]] | None:
        """ms-swift adds their real lengths, and Megatron's own trainers have them in `cu_seqlens_q`."""
        packed: Any = call[1].get("packed_seq_params")
        if getattr(packed, "qkv_format", None) != "thd":
            return None
        if getattr(packed, "cp_partition_mode", None) == "contiguous":
            self.context = self.context._replace(contiguous=True)
        real = getattr(packed, "seq_lens", None)
        if real is None and packed.cu_seqlens_q_padded is not None:
            real = packed.cu_seqlens_q.diff()
        return [documents_of(document_sizes(packed), None if real is None else list(map(int, real)))]

    def of_context_ranks(self, *numbers: float) -> np.ndarray:
        if self.context.ranks == 1:
            return super().of_context_ranks(*numbers)
        found = [()] * self.context.ranks
        torch.distributed.all_gather_object(found, numbers, group=parallel_state.get_context_parallel_group())
        return np.array(found)

    def looks_ahead(self) -> dict[str, int]:
        return tokens_ahead(self.config.num_layers, self.mtp_layers)

    def find_shards(self, optimizer: Any) -> int:
        self._shards = Shards(optimizer)
        return self._shards.ranks

    def weight(self, tensor: Any) -> Any:
        return self._shards.cut(tensor, tensor) if tensor in self._shards and self._shards.gathers_late else tensor

    def gradient(self, tensor: Any) -> Any | None:
        return self._shards.cut(tensor, tensor.main_grad) if tensor in self._shards else super().gradient(tensor)

    def applied_gradient(self, tensor: Any) -> Any | None:
        if tensor not in self._shards:
            return super().applied_gradient(tensor)
        grad = getattr((master := self._shards.master(tensor)).values, "grad", None)
        return self.gradient(tensor) if grad is None else like(master, grad)

    def master(self, tensor: Any, optimizer: Any) -> Any:
        return self._shards.master(tensor) if tensor in self._shards else super().master(tensor, optimizer)

    def updated(self, tensor: Any, optimizer: Any) -> Any:
        """A wide weight is its own master. Each rank's copy of it also shows what Megatron has gathered."""
        is_wide = tensor in self._shards and tensor.element_size() >= 4
        return self.weight(tensor) if is_wide else self.master(tensor, optimizer)

    def optimizer_settings(self, optimizer: Any) -> dict[str, Any]:
        return super().optimizer_settings(optimizer) | {"clip_grad": optimizer.config.clip_grad}

    def steps_taken(self, optimizer: Any) -> int:
        parts = getattr(optimizer, "chained_optimizers", [optimizer])
        return max((TorchStack.steps_taken(self, part.optimizer) for part in parts if part.optimizer), default=0)

    def optimized(self, optimizer: Any) -> Iterable[Any]:
        return ()

    def facts(self) -> dict[str, Any]:
        config, facts = self.config, super().facts()
        facts["determinism"]["megatron_deterministic_mode"] = config.deterministic_mode
        sizes = {"tp": self.tensor_size, "sp": config.sequence_parallel, "ep": config.expert_model_parallel_size}
        if vpp := config.virtual_pipeline_model_parallel_size:
            sizes["vpp"] = vpp
        if self.context.ranks > 1:
            sizes["cp"] = self.context.ranks
        return facts | {"parallel": sizes | {"pp": self.stage_count, "dp": self.data_size}}


STACK = MegatronStack
