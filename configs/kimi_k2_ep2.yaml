description: Kimi-K2 in miniature, expert parallel
model: {tiny: deepseek_v3}
data: {seed: 0, length: 57}
train: {steps: 3, lr: 1.0e-3, weight_decay: 0.1, clip_grad: 1.0}
precision: lifted
sides:
  torch: {backend: megatron, parallel: {ep: 2}}
  paddle: {backend: paddle, parallel: {ep: 2}}
