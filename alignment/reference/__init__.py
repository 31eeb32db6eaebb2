"""The project's own Paddle model and optimizer, for what only PaddleFleet can build. See docs/paddle.md.

RoPE may be plain or YaRN, partial (`partial_rotary_factor`, `rotary_dim`), and in latent attention interleaved or
half-split. Where Megatron and transformers differ, the model does this:

- The latent norms and the indexer's `k_norm` use `rms_norm_eps`. transformers uses 1e-6.
- An expert group scores the sum of its best `num_experts_per_tok // topk_group`. transformers takes its best 2.
- With one expert a token, its weight is not normalised. transformers normalises it.
- `norm_topk_prob: false` and `rope_interleave: false` are honoured. Megatron's source honours neither.
- The indexer has no Hadamard rotation. Megatron's changes no score, except by rounding.

The model has its own softmax, cross-entropy and norms: on a CPU, Paddle 3.3.1 clamps the exponent of the first two at
-64, and `layer_norm` rounds epsilon to float32. As in Megatron, master weights, gradient sums, the router, its bias and
the loss are float32. `up_gate_proj` holds the gate first, and `qkv_proj` has each key-value head's queries, key and
value.

Tensor parallel uses Fleet's column, row and vocabulary parallel layers, and gathers the logits for the loss. Sequence
parallel uses Fleet's linears for it: norms, routers, the latents' down projections and the indexer see their own
tokens, and only gradients with Fleet's `sequence_parallel` tag are summed. Expert parallel gathers the tokens over the
group, runs each rank's own experts, and sums the results. Data parallel sums the gradients once a step.

To add a family, which is needed only if PaddleFormers cannot build it without PaddleFleet:

- Describe it in `FAMILIES` and `Architecture.tensors` (architecture.py), and add it to case/miniatures.yaml.
- Put its defaults in model/config.py. A new combination of the present blocks needs no more code.
- Build a new block from `column`, `row` and `replicated` (model/linear.py), so that it runs under tensor parallel.
- Compare it with `backend: transformers`, and then with Megatron.
"""
