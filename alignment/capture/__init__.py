"""The one session that attaches to a trainer. It needs only the standard library, numpy and that framework.

`align capture` puts a folder with only a `sitecustomize.py` in front of PYTHONPATH, and sets ALIGN_CAPTURE. The user's
own `sitecustomize` still runs. A process that imports neither framework, or is a framework's launcher, is not changed,
and one that trains no model writes nothing. The stack is the library that the model's class derives from, inside any
LoRA wrapper; any other model is a plain one. The loss is a microbatch's first call of the framework's cross-entropy, or
on Megatron and PaddleFleet of the model's own loss function.

A tap is a hook that records one tensor and its gradient. In code, a tensor's `native` name or layout is the
framework's own, and the `reference` is the first side, against which errors are measured.

What is recorded, in detail:

- The batch: `input_ids`, `labels` as the loss gets them, and `position_ids` and `attention_mask` if the model gets
  them.
- Modules: each one with parameters in a library's model, and every one in a plain model. A second call is `NAME#2`.
- RoPE: queries and keys before and after, as `q_rope` and `k_rope`, of any function with `rotary` or `rope` in its name
  in the files that define the model. Pairs that stay interleaved are shown as two halves.
- Top-k: the scores, with logits as their softmax, and the choice. In a library's model also the router's weights, the
  weighted sum of the experts, and the choice that sparse attention used.
- `loss`: the mean of `loss.per_token` over the step's labels, or without a cross-entropy the sum of what `backward()`
  was called on. Its `output_grad` is the microbatch's share of the step's gradient.
- `objective`: all that a microbatch backpropagated, with the terms that Megatron attaches inside the graph. It is
  scaled to equal the microbatch's mean loss when there is no other term.
- `optimizer.clip_factor`: the factor by which a gradient really changed on its way to the optimizer.
  `optimizer.grad_norm` is there if the trainer computed one.

Megatron backpropagates a microbatch's sum over tokens, and PaddleFormers its mean. So activation gradients are recorded
as if each counted token's loss had gradient 1; the run itself and parameter gradients keep their scale. A pipeline's
last stage tells the others that factor. A stack that cannot do so rescales nothing in a pipeline.

On Paddle, a node in the graph would change the order in which gradients are summed. So under a command the taps only
watch, and a module's input gradient is left out where other code uses the same tensor, as a residual does. Lifted and
isolated runs have them all. On the Paddle backends each tap is one identity node in every step, so what is captured
changes no bit, although a model with no taps may sum in another order. On Torch, an identity node at an input would
turn `(residual + a) + b` into `residual + (a + b)`, so the tap hands on each use's gradient by itself, for up to 16
uses.

Under data parallel, rank `r` of `n` has microbatches `r`, `r + n` and so on, and the ranks exchange a few numbers a
step.
"""
