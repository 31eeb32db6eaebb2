description: Qwen3-MoE in miniature, on PaddleFormers' own classes and Paddle's own optimizer
model: {tiny: qwen3_moe, norm_topk_prob: true}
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
