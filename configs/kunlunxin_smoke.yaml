description: The KunlunXin smoke shape, a tiny llama; it runs on the CPU where there is no XPU
model: {tiny: llama, num_hidden_layers: 2, hidden_size: 128, num_attention_heads: 4, num_key_value_heads: 4}
data: {seed: 0, length: 128}
train: {steps: 3, microbatches: 1, micro_batch_size: 1, lr: 1.0e-3, weight_decay: 0.1, clip_grad: 1.0}
precision: lifted
sides:
  torch: {backend: megatron}
  paddle: {backend: paddle}
launch: {platform: kunlunxin}
