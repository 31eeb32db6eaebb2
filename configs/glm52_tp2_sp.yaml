description: GLM-5.2 in miniature, tensor and sequence parallel
model: {tiny: glm_moe_dsa}
data: {seed: 0, length: 57}
train: {steps: 3, lr: 1.0e-3, weight_decay: 0.1, clip_grad: 1.0, indexer_loss_weight: 0.01}
precision: lifted
sides:
  torch: {backend: megatron, parallel: {tp: 2, sp: true}}
  paddle: {backend: paddle, parallel: {tp: 2, sp: true}}
prove_determinism: true
