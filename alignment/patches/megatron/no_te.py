"""Patches for a run without Transformer Engine (TE), on any device.

Some forks of ms-swift and Megatron carry a few of these. Each one here either looks first, or sets a value rather than
changing one, so that its effect is never applied twice.
"""

from __future__ import annotations

import builtins
import copy
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from alignment.errors import AlignError
from alignment.patches.megatron import local_attention
from alignment.patches.registry import patch, wrap

_PACKAGES = ("transformer_engine", "transformer_engine_torch", "apex", "amp_C", "fused_weight_gradient_mlp_cuda")
_TE_CLASSES = (
    "TELinear",
    "TEColumnParallelLinear",
    "TERowParallelLinear",
    "TELayerNormColumnParallelLinear",
    "TEGroupedLinear",
    "TEColumnParallelGroupedLinear",
    "TERowParallelGroupedLinear",
    "TEDotProductAttention",
    "TEFusedMLP",
)
# The norms that TE fuses into the linear that follows, and where local specs keep them.
_STANDALONE_NORMS = {
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "mlp.linear_fc1.layer_norm_weight": "pre_mlp_layernorm.weight",
    "linear_q_up_proj.layer_norm_weight": "q_layernorm.weight",
    "linear_kv_up_proj.layer_norm_weight": "kv_layernorm.weight",
}


def install() -> None:
    placeholder_classes()
    import_bridge()
    local_specs()
    local_dsa_spec()
    replicated_linear()
    torch_norm()
    latent_attention_width()
    local_attention.by_document()
    hadamard()
    standalone_norm_names()
    sequential_expert_names()
    expert_bias_out_of_place()
    sharded_down_projections()


def audit(model: torch.nn.Module) -> None:
    """Refuse a model that holds any TE module, or a subclass of one."""
    for name, module in model.named_modules():
        if any("transformer_engine" in base.__module__ for base in type(module).__mro__):
            raise AlignError(f"{name} is {type(module).__name__}, a Transformer Engine module, but TE must be off")


@patch
def hide_packages() -> None:
    """Where TE or apex can be imported, Megatron takes Adam, the gradient norm and the router's GEMM from it."""
    for name in _PACKAGES:
        if sys.modules.get(name) is not None:
            raise AlignError(f"{name} was imported before it could be hidden; look for a sitecustomize or a .pth file")
        sys.modules[name] = None  # type: ignore[assignment]  # Python's own way to make an import fail


@patch
def placeholder_classes() -> None:
    """Without TE, Megatron's wrappers of it are None or mocks. mcore-bridge derives from them and tests for them."""
    from megatron.core.extensions import transformer_engine as wrappers

    def refuse(self: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        raise AlignError(f"Megatron cannot build this model with TE off: it asks for {type(self).__name__}")

    for name in _TE_CLASSES:
        setattr(wrappers, name, type(name, (torch.nn.Module,), {"__init__": refuse, "__module__": wrappers.__name__}))


@patch
def import_bridge() -> None:
    """mcore-bridge has a bare `import transformer_engine`. It alone gets an empty package, while it is imported."""
    original = builtins.__import__
    empty = types.SimpleNamespace(pytorch=types.SimpleNamespace())

    def scoped(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        bare = name.partition(".")[0] == "transformer_engine" and not fromlist
        if bare and (globals or {}).get("__name__", "").startswith("mcore_bridge"):
            return empty
        return original(name, globals, locals, fromlist, level)

    builtins.__import__ = scoped
    try:
        import mcore_bridge.model  # noqa: F401
    finally:
        builtins.__import__ = original


@patch
def local_specs() -> None:
    """mcore-bridge asks for the decoder's and MTP's specs with `use_transformer_engine=True`."""
    from mcore_bridge.model import register

    def local(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs | {"use_transformer_engine": False})

    wrap(register, "get_gpt_decoder_block_spec")(local)
    wrap(register, "get_gpt_mtp_block_spec")(local)


@patch
def local_dsa_spec() -> None:
    """DSA looks its modules up by itself, and knows only TE's: the indexer, and MLA's linears and q/kv norms."""
    from megatron.core.models.backends import LocalSpecProvider
    from megatron.core.models.gpt import experimental_attention_variant_module_specs as specs

    wrap(specs, "_get_backend_spec_provider")(lambda *args, **kwargs: LocalSpecProvider())


def _device(config: Any) -> Any:
    return "cpu" if config.use_cpu_initialization else torch.cuda.current_device()


class ReplicatedLinear(torch.nn.Module):
    """TE's linear in its `duplicated` mode: every tensor-parallel rank holds the whole weight."""

    def __init__(self, inputs: int, outputs: int, *, config: Any, init_method: Any, bias: bool, **_: Any) -> None:
        super().__init__()
        self.config, self.input_size, self.output_size = config, inputs, outputs  # which LoRA reads
        if bias:
            raise AlignError("a replicated linear with a bias needs Transformer Engine")
        self.weight = torch.nn.Parameter(
            torch.empty(outputs, inputs, dtype=config.params_dtype, device=_device(config))
        )
        if config.perform_initialization:
            init_method(self.weight)
        self.weight.sequence_parallel = config.sequence_parallel  # a rank sees only its tokens: sum the gradient

    def forward(self, hidden_states: torch.Tensor) -> tuple[torch.Tensor, None]:
        return torch.nn.functional.linear(hidden_states, self.weight), None


@patch
def replicated_linear() -> None:
    """`LocalSpecProvider` has no `linear()`, which DSA needs for the indexer and MLA's down projections."""
    from megatron.core.models.backends import LocalSpecProvider
    from megatron.core.transformer.experimental_attention_variant import absorbed_mla

    if "linear" not in vars(LocalSpecProvider):
        LocalSpecProvider.linear = lambda self: ReplicatedLinear
        absorbed_mla.TELinear = ReplicatedLinear  # it accepts a down projection by its class


@patch
def torch_norm() -> None:
    """Megatron's torch norm refuses `persist_layer_norm` and sequence parallel, and ignores dtype and device."""
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    @wrap(WrappedTorchNorm, "__new__")
    def new(original: Callable[..., Any], cls: type, config: Any, *args: Any, **kwargs: Any) -> torch.nn.Module:
        plain = copy.copy(config)
        plain.persist_layer_norm = plain.sequence_parallel = False
        norm = original(cls, plain, *args, **kwargs).to(_device(config), config.params_dtype)
        for parameter in norm.parameters():
            parameter.sequence_parallel = config.sequence_parallel
        return norm


@patch
def latent_attention_width() -> None:
    """Plain MLA tells attention the widths of its keys and values, which only TE's attention takes."""
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    @wrap(DotProductAttention, "__init__")
    def init(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("k_channels", None)  # it sets only the softmax scale, and MLA passes that too
        value_width = kwargs.pop("v_channels", None)
        original(self, *args, **kwargs)
        if value_width is not None:
            self.hidden_size_per_partition = value_width * self.num_attention_heads_per_partition


@functools.cache
def _hadamard_matrix(size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if size & (size - 1):
        raise AlignError(f"index_head_dim must be a power of two for the Hadamard rotation, found {size}")
    signs = [[(-1) ** (row & column).bit_count() for column in range(size)] for row in range(size)]
    return torch.tensor(signs, dtype=dtype, device=device)


@patch
def hadamard() -> None:
    """The indexer's rotation needs a CUDA extension and bf16. This is the same product, accumulated in float32."""
    from megatron.core.transformer.experimental_attention_variant import dsa

    @wrap(dsa, "rotate_activation")
    def rotate(_: Any, x: torch.Tensor) -> torch.Tensor:
        wide, size = x.float(), x.size(-1)
        return (wide @ _hadamard_matrix(size, wide.dtype, x.device) * size**-0.5).to(x.dtype)


@patch
def standalone_norm_names() -> None:
    """The bridge loads norms into TE's fused linears. Where that parameter is absent, use the standalone norm."""
    from mcore_bridge import GPTBridge
    from mcore_bridge.utils import deep_getattr

    @wrap(GPTBridge, "_set_state_dict")
    def set_state(original: Callable[..., Any], bridge: Any, module: Any, key: str, *args: Any, **kwargs: Any) -> Any:
        if key in _STANDALONE_NORMS and deep_getattr(module, key) is None:
            key = _STANDALONE_NORMS[key]
        return original(bridge, module, key, *args, **kwargs)


@patch
def sequential_expert_names() -> None:
    """The bridge knows only TE's grouped experts, with `linear_fc1.weight0` and so on. Show it ours in that form."""
    from mcore_bridge import GPTBridge

    def grouped(experts: Any, linear: str) -> types.SimpleNamespace:
        linears = enumerate(getattr(each, linear) for each in experts)
        parameters = {f"{name}{i}": tensor for i, each in linears for name, tensor in each.named_parameters()}
        return types.SimpleNamespace(**parameters)

    @wrap(GPTBridge, "_set_mlp_state")
    def set_state(original: Callable[..., Any], bridge: Any, mlp: Any, *args: Any, **kwargs: Any) -> Any:
        if experts := getattr(mlp, "local_experts", None):
            mlp = types.SimpleNamespace(**{name: grouped(experts, name) for name in ("linear_fc1", "linear_fc2")})
        return original(bridge, mlp, *args, **kwargs)


@patch
def expert_bias_out_of_place() -> None:
    """A sequential expert adds its bias in place to its last linear's output, which autograd refuses for a view."""
    from megatron.core.tensor_parallel import RowParallelLinear

    @wrap(RowParallelLinear, "forward")
    def forward(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
        output, bias = original(self, *args, **kwargs)
        return output.clone() if self.is_expert and bias is not None else output, bias


@patch
def sharded_down_projections() -> None:
    """Plain MLA's local spec shards its down projections over TP. The bridge takes them for replicated, as TE's are."""
    from mcore_bridge import GPTBridge

    @wrap(GPTBridge, "_get_tp_split_dim")
    def split_dim(original: Callable[..., Any], bridge: Any, key: str | None) -> int | None:
        down = key in ("linear_q_down_proj.weight", "linear_kv_down_proj.weight")
        return 0 if down and bridge.config.experimental_attention_variant != "dsa" else original(bridge, key)
