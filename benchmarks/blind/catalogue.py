"""The faults. Each re-creates the mistake of a public report in a library that the bundled cases run.

Most reports are about another project, and were read as excerpts. `change` and `must_say` are model-labelled.
Do not alter a fault because of how it scores.
"""

from __future__ import annotations

from dataclasses import dataclass

from benchmarks.blind.seeding import Edit


@dataclass(frozen=True)
class Setup:
    case: str
    settings: tuple[str, ...] = ()
    steps: int = 1


@dataclass(frozen=True)
class Fault:
    name: str
    report: str
    setup: Setup
    side: str
    part: str  # forward, between modules, loss, backward, collective or optimizer
    change: str
    must_say: str  # what a cause has to say, in any words, to tell an engineer what to change
    module: str
    edits: tuple[Edit, ...]


QWEN = Setup("qwen3_moe")
QWEN_ON_TRANSFORMERS = Setup("qwen3_moe", ("sides.torch.backend=transformers",))
DEEPSEEK = Setup("deepseek_v3")
AIR = Setup("glm45_air")
AIR_TP = Setup("glm45_air", ("sides.torch.parallel={tp: 2, sp: true}",))
AIR_WARM_UP = Setup("glm45_air", ("train.warmup_steps=1", "train.schedule_steps=10"), steps=3)
GLM52 = Setup("glm52", ("prove_determinism=false",))
GLM52_PP = Setup("glm52", ("prove_determinism=false", "sides.torch.parallel={pp: 2}"))

FAULTS = (
    Fault(
        name="kv_heads_tiled",
        report="https://github.com/onnx/onnx/pull/7274",
        setup=QWEN,
        side="paddle",
        part="forward",
        change="Key and value heads are repeated as 0 1 0 1, not as 0 0 1 1.",
        must_say="query heads meet the wrong key-value heads: they are tiled, or repeated in another order",
        module="paddleformers.nn.attention.eager_attention",
        edits=(
            (
                "[:, :, None, :, :].expand(batch, num_key_value_heads, n_rep,",
                "[:, None, :, :, :].expand(batch, n_rep, num_key_value_heads,",
            ),
        ),
    ),
    Fault(
        name="qk_norm_after_rope",
        report="https://github.com/meta-pytorch/torchtune/issues/2809",
        setup=QWEN,
        side="paddle",
        part="between modules",
        change="The query and key norms run after RoPE, not before it.",
        must_say="RoPE comes before the query and key norms, or the norms' inputs are already rotated",
        module="paddleformers.transformers.qwen3_moe.modeling",
        edits=(
            ("        query_states = self.q_norm(query_states)", ""),
            ("        key_states = self.k_norm(key_states)", ""),
            (
                "key_states, cos, sin)\n",
                "key_states, cos, sin)\n"
                "        query_states, key_states = self.q_norm(query_states), self.k_norm(key_states)",
            ),
        ),
    ),
    Fault(
        name="group_score_is_maximum",
        report="https://github.com/vllm-project/vllm/pull/13474",
        setup=DEEPSEEK,
        side="paddle",
        part="forward",
        change="An expert group's score is its best expert's, not the sum of its best two.",
        must_say="groups are ranked by their maximum, not by the sum of the top 2",
        module="paddleformers.transformers.deepseek_v3.modeling",
        edits=((".topk(2, dim=-1)[0]\n            .sum(dim=-1)", ".max(axis=-1)\n"),),
    ),
    Fault(
        name="experts_overwrite",
        report="https://github.com/AviSoori1x/makeMoE/issues/2",
        setup=DEEPSEEK,
        side="paddle",
        part="between modules",
        change="Each expert's output overwrites the token's row and is not added to it.",
        must_say="expert outputs are assigned and not summed, or only a token's last expert counts",
        module="paddleformers.transformers.deepseek_v3.modeling",
        edits=(
            (
                ".index_add_(index=token_indices, axis=0, value=weighted_output)",
                " = paddle.scatter(final_hidden_states, token_indices, weighted_output)",
            ),
        ),
    ),
    Fault(
        name="residual_after_norm",
        report="https://github.com/lbcb-sci/RiNALMo/issues/9",
        setup=AIR,
        side="paddle",
        part="between modules",
        change="The residual around attention is the input norm's output, not its input.",
        must_say="the residual is taken after input_layernorm, or the normalised value is added",
        module="paddleformers.transformers.glm4_moe.modeling",
        edits=(
            (
                "residual = hidden_states\n\n        hidden_states = self.input_layernorm(hidden_states)",
                "hidden_states = self.input_layernorm(hidden_states)\n\n        residual = hidden_states",
            ),
        ),
    ),
    Fault(
        name="route_scale_twice",
        report="https://github.com/vllm-project/vllm/pull/45037",
        setup=AIR,
        side="paddle",
        part="between modules",
        change="The routed experts' sum is multiplied by the route scale, which the router has already applied.",
        must_say="the routed part, and not the shared expert, has a further factor of 2.5",
        module="paddleformers.transformers.glm4_moe.modeling",
        edits=(
            (
                "hidden_states + self.shared_experts(residuals)",
                "hidden_states * self.gate.routed_scaling_factor + self.shared_experts(residuals)",
            ),
        ),
    ),
    Fault(
        name="norm_weight_without_gradient",
        report="https://github.com/unslothai/unsloth/pull/4550",
        setup=DEEPSEEK,
        side="paddle",
        part="backward",
        change="RMSNorm passes no gradient to its weight.",
        must_say="the norm's weight gets no gradient, or is detached",
        module="paddleformers.nn.norm",
        edits=(("return hidden_states * self.weight", "return hidden_states * self.weight.detach()"),),
    ),
    Fault(
        name="norm_weight_first",
        report="https://github.com/vllm-project/tpu-inference/pull/3040",
        setup=QWEN_ON_TRANSFORMERS,
        side="torch",
        part="forward",
        change="RMSNorm multiplies by its weight before it takes the mean square, not at the end.",
        must_say="the weight is applied before normalising, or the variance is that of the weighted input",
        module="transformers.models.qwen3_moe.modeling_qwen3_moe",
        edits=(
            ("= hidden_states.to(torch.float32)", "= hidden_states.to(torch.float32) * self.weight"),
            ("return self.weight * hidden_states", "return hidden_states"),
        ),
    ),
    Fault(
        name="swiglu_gradient_in_row_zero",
        report="https://github.com/ByteDance-Seed/Triton-distributed/issues/180",
        setup=AIR,
        side="torch",
        part="backward",
        change="The experts' SwiGLU backward writes its input's gradient to row 0 alone.",
        must_say="the activation's backward in the experts loses the gradient of all rows but one",
        module="megatron.core.fusions.fused_bias_swiglu",
        edits=(
            (
                "input_grad = swiglu_back(g * weights, y)",
                "input_grad = torch.zeros_like(y); input_grad[:1] = swiglu_back(g * weights, y)[-1:]",
            ),
        ),
    ),
    Fault(
        name="indexer_inputs_attached",
        report="https://github.com/vllm-project/speculators/pull/846",
        setup=GLM52,
        side="torch",
        part="backward",
        change="The indexer's inputs are not detached, so its loss also trains the main model.",
        must_say="the indexer's gradient flows into its inputs, or a detach is missing",
        module="megatron.core.transformer.experimental_attention_variant.dsa",
        edits=(("        x = x.detach()\n        qr = qr.detach()", "\n"),),
    ),
    Fault(
        name="loss_on_gathered_logits",
        report="https://github.com/NVIDIA/Megatron-LM/issues/7452",
        setup=AIR_TP,
        side="torch",
        part="loss",
        change="The logits are gathered over TP, and then given to the loss that expects a shard of the vocabulary.",
        must_say="the logits are gathered before a vocabulary-parallel loss, or the loss is too large by log(TP)",
        module="mcore_bridge.model.gpt_model",
        edits=(
            (
                "hidden_states, weight=output_weight, runtime_gather_output=runtime_gather_output)",
                "hidden_states, weight=output_weight, runtime_gather_output=True)",
            ),
        ),
    ),
    Fault(
        name="loss_gradient_on_one_shard",
        report="https://github.com/modelscope/ms-swift/pull/9947",
        setup=AIR_TP,
        side="torch",
        part="loss",
        change="In the loss's backward, only the rank that holds a token's label gives its logits a gradient.",
        must_say="the softmax gradient is zero on the vocabulary shards that do not hold the label",
        module="megatron.core.tensor_parallel.cross_entropy",
        edits=(("grad_input = softmax\n", "grad_input = softmax.masked_fill(target_mask.unsqueeze(-1), 0.0)\n"),),
    ),
    Fault(
        name="mtp_embedding_unsummed",
        report="https://github.com/NVIDIA-NeMo/Megatron-Bridge/pull/5380",
        setup=GLM52_PP,
        side="torch",
        part="collective",
        change="The gradients of the embedding and of its copy on the MTP stage are summed only if the head is tied.",
        must_say="the embedding's gradient is not summed over the pipeline stages",
        module="megatron.core.distributed.finalize_model_grads",
        edits=(("_output_weights or getattr(config, 'mtp_num_layers', 0):", "_output_weights:"),),
    ),
    Fault(
        name="copies_counted_in_norm",
        report="https://github.com/ROCm/TransformerEngine/pull/715",
        setup=AIR_TP,
        side="torch",
        part="optimizer",
        change="The gradient norm counts a replicated weight once for each TP rank.",
        must_say="the gradient norm counts replicated weights on every TP rank",
        module="megatron.core.optimizer.optimizer",
        edits=(("is_not_shared and is_not_tp_duplicate and", "is_not_shared and"),),
    ),
    Fault(
        name="warm_up_subtracted_twice",
        report="https://github.com/areal-project/AReaL/pull/1289",
        setup=AIR_WARM_UP,
        side="torch",
        part="optimizer",
        change="The scheduler is given its length less the warm-up, which it subtracts again.",
        must_say="the learning rate's schedule differs: its decay is shorter",
        module="swift.megatron.utils.megatron_lm_utils",
        edits=(("lr_decay_steps=lr_decay_steps,", "lr_decay_steps=lr_decay_steps - lr_warmup_steps,"),),
    ),
)
