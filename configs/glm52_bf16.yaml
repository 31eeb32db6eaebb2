description: GLM-5.2 in miniature, in bfloat16
model: {tiny: glm_moe_dsa}
data: {seed: 0, length: 57}
train: {steps: 3, lr: 1.0e-3, weight_decay: 0.1, clip_grad: 1.0, indexer_loss_weight: 0.01}
precision: bfloat16
sides:
  torch: {backend: megatron}
  paddle: {backend: paddle}
