description: GLM-5.2 in miniature, with MTP and the indexer loss
model: {tiny: glm_moe_dsa}
data: {seed: 0, length: 57}
train: {steps: 100, lr: 1.0e-3, weight_decay: 0.1, clip_grad: 1.0, indexer_loss_weight: 0.01}
precision: lifted
sides:
  torch: {backend: megatron}
  paddle: {backend: paddle}
prove_determinism: true
