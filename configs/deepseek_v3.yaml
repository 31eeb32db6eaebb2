description: DeepSeek-V3 in miniature, with YaRN and expert groups, on PaddleFormers' own classes and Paddle's own optimizer
model:
  tiny: deepseek_v3
  n_routed_experts: 8
  n_group: 2
  rope_scaling:
    type: yarn
    factor: 4.0
    original_max_position_embeddings: 256
    beta_fast: 32.0
    beta_slow: 1.0
    mscale: 1.0
    mscale_all_dim: 1.0
data: {seed: 0, length: 57}
train: {steps: 3, lr: 1.0e-3, weight_decay: 0.1, clip_grad: 1.0}
precision: lifted
sides:
  torch: {backend: megatron}
  paddle: {backend: paddleformers, optimizer: paddle}
known:
  - name: optimizer
    phase: update
    cause: clipping
    bound: 1.0e-6
    reason: Paddle clips by c / max(norm, c), and Megatron by c / (norm + 1e-6)
