"""The faults, and what a correct diagnosis of each says. A patch of the same name in patches/ seeds it."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

PATCHES = Path(__file__).with_name("patches")


class Fault(NamedTuple):
    name: str
    phase: str = ""  # empty for a control, which must give no finding
    where: str = ""  # a regular expression for the names of its findings
    cause: str = ""  # one for the `kind: text` of a true cause; empty where no kind describes it
    case: str = "glm52"
    sets: tuple[str, ...] = ()
    side: str = "paddle"  # that has it
    precision: str = ""  # the only one in which it exists

    @property
    def patch(self) -> Path | None:
        path = PATCHES / f"{self.name}.py"
        return path if path.exists() else None

    @property
    def line(self) -> str:
        return LINES.get(self.name, "")


def _layer(number: int | str, module: str) -> str:
    return rf"model\.layers\.{number}\.{module}"


_PAIRS = "rotary: .*interleaved on torch, half-split on paddle"
_SP = "glm52_tp2_sp"
_GLM45 = {"case": "glm45_air", "side": "torch"}
_CP2, _PACKED = ("sides.torch.parallel.cp=2",), ("sides.torch.train.packing=true",)
_AUX, _PIPELINE = "train.aux_loss_weight=1e-4", "sides.paddle.parallel.pp=2"
_UNSUMMED = "reduction: .*paddle's ranks 0 and 1"

# Re-creations of misalignments that were reported in public.
REPORTED = (
    Fault("attention_rope_pairs", "forward", _layer(1, "self_attn"), _PAIRS),
    Fault("indexer_rope_pairs", "forward", _layer(2, "self_attn.indexer"), _PAIRS),
    Fault("indexer_without_relu", "forward", _layer(0, "self_attn.indexer"), "activation: torch applies relu"),
    Fault("latent_norm_epsilon", "forward", _layer(0, "self_attn.q_a_layernorm"), "epsilon: .*1e-05 on torch, 1e-06"),
    Fault("wrong_layers_choice", "forward", _layer(3, "self_attn"), r"source: paddle uses .*layers\.0\..*layers\.2\."),
    Fault("indexer_weights_in_bf16", "forward", _layer(2, "self_attn.indexer"), "narrow-dtype: .*bfloat16"),
    Fault("yarn_frequencies", "forward", _layer(2, "self_attn"), "rotary: rotary frequencies"),
    Fault("router_bias_in_bf16", "load", _layer(1, "mlp.gate.e_score_correction_bias"), "narrow-dtype: .*bfloat16"),
    Fault("weights_include_bias", "forward", _layer(2, "mlp.gate"), r"bias: .*with \S+_bias on paddle"),
    Fault("weights_not_normalised", "forward", _layer(3, "mlp.gate"), "normalisation: not normalised on paddle"),
    Fault("gate_weight_dtype", "load", _layer(1, "mlp.gate(.weight)?"), "dtype: "),
    Fault("experts_round_twice", "forward", _layer(2, "mlp.experts"), "narrow-dtype: .*bfloat16"),
    Fault("padded_to_58", "load", "input_ids|batch", "length: .*60.*58", _SP, ("sides.paddle.train.pad_multiple=2",)),
    Fault("mtp_counts_ignored_labels", "forward", "mtp_loss", "averaging: .*positions on paddle"),
    Fault("mtp_divisor", "backward", "mtp_loss", r"factor: .*N/\(N\+1\)"),
    Fault("mtp_in_reported_loss", "forward", "loss", "term: .*paddle includes 0.1 times mtp_loss"),
    Fault("mean_of_means", "forward", "loss", "averaging: .*mean of the microbatches' means on paddle"),
    Fault("norm_gradient_unsummed", "backward", _layer(1, "input_layernorm.weight"), _UNSUMMED, _SP),
    Fault("latent_gradients_unsummed", "backward", _layer(2, r"self_attn\.(q|kv)_a_proj.*weight"), _UNSUMMED, _SP),
    Fault(
        "expert_gradients_doubled",
        "backward",
        _layer(r"\d", "mlp.experts"),
        "factor: .*paddle is 2 times torch",
        sets=("sides.paddle.parallel.ep=2",),
    ),
    # Every term of the objective has it, and each enters the graph at a place of its own.
    Fault("objective_doubled", "backward", r"loss|mtp_loss|.*\.indexer", "factor: .*paddle is 2 times"),
    Fault("betas_in_float32", "update", "optimizer", "optimizer: .*beta.*float32"),
    Fault("coupled_decay", "update", "optimizer", "decay: .*added to the gradient on paddle"),
    Fault(
        "aux_loss_without_gradient",
        "forward",
        "objective",
        "term: torch computes aux_loss but does not backpropagate it",
        "glm45_air",
        (_AUX, "sides.paddle.backend=paddle"),
        "torch",
    ),
    Fault("pipeline_loss_by_rows", "forward", "loss", "averaging: .*sequences' means on paddle", sets=(_PIPELINE,)),
    Fault("context_gradients_unsummed", "backward", _layer(r"\d", "self_attn"), "reduction: ", sets=_CP2, **_GLM45),
    Fault("context_own_slice_only", "forward", _layer(r"\d", "self_attn"), "mask: ", sets=_CP2, **_GLM45),
    Fault("packed_heads_first", "forward", _layer(1, "self_attn"), "permutation: ", sets=_PACKED, **_GLM45),
)

SUBTLE = (
    Fault("one_part_in_a_million", "forward", _layer(1, "self_attn.o_proj"), r"factor: .* 1\.000001 times"),
    Fault("one_element", "forward", _layer(2, "post_attention_layernorm"), r"elements: .*\[1, 17, 3\]"),
)

# Nothing is seeded here: these are how the libraries ship.
SHIPPED = (
    Fault(
        "fused_cross_entropy",
        "backward",
        "loss|mtp_loss",
        "narrow-dtype: torch's .*bfloat16",
        sets=("sides.torch.options.cross_entropy_loss_fusion=true",),
        side="torch",
    ),
    Fault(
        "shared_rope_key_unsummed",
        "backward",
        _layer(r"\d", "self_attn"),
        "reduction: .*each rank of torch .*k_rope",
        "kimi_k2_ep2",
        ("sides.torch.parallel={tp: 2, sp: true}", "sides.paddle.parallel={}"),
        side="torch",
    ),
)

FURTHER = (
    Fault("shared_expert_halved", "forward", _layer(1, "mlp"), r"term: .*minus 0\.5 times .*shared_experts"),
    Fault("gate_and_up_swapped", "forward", _layer(0, "mlp"), "activation: .*silu of up_proj on paddle"),
    Fault("mtp_inputs_swapped", "forward", r"model\.layers\.4", "permutation: .*halves are swapped"),
    Fault("softmax_scale", "forward", _layer(0, "self_attn"), "setting: softmax_scale"),
    Fault("zero_centred_gain", "forward", r"model\.norm", r"norm: .*1 \+ weight on paddle"),
    Fault("router_detached", "backward", _layer(2, "mlp.gate"), "(absent|zero): .*on paddle"),
    Fault("one_expert_without_weight", "forward", _layer(3, "mlp.experts"), "experts: .*expert 2$"),
    Fault("positions_from_one", "forward", _layer(3, "self_attn"), r"rotary: rotary positions: .*\+1"),
    Fault("decay_on_norms", "update", "optimizer", r"decay: .*0 on torch, 0\.1 on paddle"),
    Fault("paddles_clipping", "update", "optimizer.*", "clipping: .*1 / norm on paddle"),
    Fault(
        "pipeline_drops_terms",
        "backward",
        _layer("[01]", "(mlp.gate|self_attn.indexer)"),
        "absent: no gradient on paddle",
        sets=(_AUX, _PIPELINE),
    ),
)

# Faults that an earlier release passed, refused or could not explain.
_KNOWN = 'known=[{name: "*.1.self_attn.q_a_layernorm", phase: forward, reason: eps}]'
MISSED = (
    Fault("gelu_for_silu", "forward", _layer(0, "mlp"), "activation: .*silu on torch, gelu on paddle"),
    Fault("attention_not_causal", "forward", _layer(r"\d", "self_attn"), "mask: paddle applies", **_GLM45),
    Fault("labels_shifted_twice", "forward", "loss|mtp_loss", "shift: .*label", **_GLM45),
    Fault("embeddings_frozen", "backward", r"model\.embed_tokens.*", "frozen: .*torch", side="torch"),
    Fault(
        "grad_norm_omits_experts",
        "update",
        "optimizer.*",
        "clipping: gradient norm: .*without .*experts",
        _SP,
        ("sides.torch.parallel={tp: 2, sp: true, ep: 2}",),
        "torch",
    ),
    Fault("second_fault_behind_known", "backward", _layer(1, "self_attn.q_a_layernorm.*"), "factor: ", sets=(_KNOWN,)),
    Fault("output_scaled_in_bf16", "forward", _layer(0, "self_attn.o_proj"), "(drift|factor): ", precision="bfloat16"),
    Fault("grads_accumulated_in_bf16", "backward", "model.*", "dtype: ", side="torch", precision="bfloat16"),
)

# Reported in public as well. These need a sharded optimizer, or a run that is resumed.
_FOUR = "train.microbatches=4"
_ON_TWO = {"sets": (_FOUR, "sides.torch.parallel={dp: 2, sharded_optimizer: true}"), "side": "torch"}
_ON_ONE = {"sets": (_FOUR, "sides.torch.parallel={sharded_optimizer: true}"), "side": "torch"}
SHARDED = (
    Fault("sharded_microbatches_lost", "backward", "model", "accumulation: on torch, .*0 and 1 are missing", **_ON_TWO),
    Fault("sharded_norm_unsummed", "update", "optimizer", "reduction: .*torch's ranks 0 and 1 .*squares", **_ON_TWO),
    Fault("last_microbatch_unreduced", "backward", "model", "reduction: .*rank 0.* 3 is .*rank 1.* 2 is", **_ON_TWO),
    Fault("gradients_double_each_microbatch", "backward", "model", "accumulation: .* 8, 4, 2 and 1 times", **_ON_ONE),
    Fault(
        "expert_gradients_double_each_microbatch",
        "backward",
        _layer(r"\d", "mlp.experts"),
        "accumulation: ",
        sets=(_FOUR, "sides.torch.parallel={ep: 2, sharded_optimizer: true}"),
        side="torch",
    ),
    Fault(
        "stale_weights_after_loading",
        "load",
        "weights",
        "resume: after torch has loaded .*experts.* that training started from",
        sets=(*_ON_TWO["sets"], "sides.torch.train.resume_after=1"),
        side="torch",
    ),
)

CONTROLS = (
    Fault("expert_order"),
    Fault("transposed_gemm"),
    Fault("two_threads", sets=("sides.torch.env.OMP_NUM_THREADS=2", "sides.paddle.env.OMP_NUM_THREADS=2")),
    Fault("another_layout", sets=("sides.paddle.parallel.tp=2", "sides.paddle.parallel.sp=true")),
)

GROUPS = {"reported": REPORTED, "subtle": SUBTLE, "shipped": SHIPPED, "further": FURTHER}
GROUPS |= {"missed": MISSED, "sharded": SHARDED, "controls": CONTROLS}
BY_NAME = {fault.name: fault for group in GROUPS.values() for fault in group}

# A regular expression for the code of each fault's line: the one that computes the wrong value or, where the patch
# only changes a setting, the one that reads it. A fault in loading has none, and nor has a step that is never run.
LINES = {
    "attention_rope_pairs": r"if self\.interleaved",
    "indexer_rope_pairs": r"if self\.interleaved",
    "indexer_without_relu": r"self\.activation\(",
    "latent_norm_epsilon": r"self\.eps",
    "wrong_layers_choice": r"self\.source_layer",
    "indexer_weights_in_bf16": r'astype\("bfloat16"\)',
    "yarn_frequencies": r"self\.yarn\.stretch|ramp",
    "weights_include_bias": r"weigh\(scores \+",
    "experts_round_twice": r'astype\("bfloat16"\)',
    "mtp_counts_ignored_labels": r"ones_like\(mask\)",
    "mtp_divisor": r"mtp_labels \+ 1",
    "mtp_in_reported_loss": r"extra",
    "mean_of_means": r"total / count",
    "pipeline_loss_by_rows": r"counted\.sum\(1\)|means\.mean",
    "expert_gradients_doubled": r"grad \* 2",
    "objective_doubled": r"objective \* 2",
    "betas_in_float32": r"np\.float32|beta[12]",
    "coupled_decay": r"grad \+ decay",
    "context_gradients_unsummed": r"tensor_parallel_output_grad",
    "context_own_slice_only": r"hidden_keys|isin",
    "packed_heads_first": r"by_head",
    "one_part_in_a_million": r"1 \+ 1e-6",
    "one_element": r"error",
    "fused_cross_entropy": r"bfloat16",
    "shared_expert_halved": r"\* 0\.5",
    "gate_and_up_swapped": r"\[::-1\]",
    "mtp_inputs_swapped": r"hnorm\(x\), embedded",
    "softmax_scale": r"self\.softmax_scale",
    "zero_centred_gain": r"1 \+ 1 / norm",
    "router_detached": r"forward\(x\.detach",
    "one_expert_without_weight": r"self\.weigh\(",
    "positions_from_one": r"positions \+ 1",
    "decay_on_norms": r"decay_of|lr \* decay",
    "paddles_clipping": r"max\(norm,",
    "gelu_for_silu": r"F\.gelu",
    "attention_not_causal": r"zeros_like\(mask\)",
    "labels_shifted_twice": r"labels\[:, 1:\]",
    "grad_norm_omits_experts": r"is_expert",
    "second_fault_behind_known": r"grad \* -100",
    "output_scaled_in_bf16": r"1\.03",
}


def clean(seed: int) -> Fault:
    """A control with other weights and other data."""
    return Fault(f"seed_{seed}", sets=(f"model.seed={seed}", f"data.seed={seed}"))
