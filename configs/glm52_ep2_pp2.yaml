description: GLM-5.2 in miniature, expert and pipeline parallel
model: {tiny: glm_moe_dsa}
data: {seed: 0, length: 57}
train: {steps: 3, microbatches: 4, lr: 1.0e-3, weight_decay: 0.1, clip_grad: 1.0, indexer_loss_weight: 0.01}
precision: lifted
sides:
  torch: {backend: megatron, parallel: {ep: 2, pp: 2}}
  paddle: {backend: paddle, parallel: {ep: 2}}
