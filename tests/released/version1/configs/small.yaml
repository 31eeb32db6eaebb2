model: {tiny: llama, num_hidden_layers: 1, hidden_size: 8, num_attention_heads: 2, num_key_value_heads: 2, head_dim: 4, intermediate_size: 8}
data: {length: 5}
train: {steps: 1, microbatches: 1, micro_batch_size: 1}
sides:
  left: {backend: paddle}
  right: {backend: paddle, patch: double.py}
capture: {include: ["model.norm", "model.norm.*", "lm_head"]}
known: [{name: model.norm, reason: the right side doubles this norm}]
