description: GLM-5.2 in miniature, on PaddleFormers' own class, which PaddleFleet builds. It needs a GPU
# PaddleFormers 1.2 loads an indexer for every layer, and PaddleFleet's MTP takes longer rows than Megatron's.
model: {tiny: glm_moe_dsa, index_topk_freq: 1, num_nextn_predict_layers: 0}
data: {seed: 0, length: 57}
train: {steps: 3, lr: 1.0e-3, weight_decay: 0.1, clip_grad: 0}
precision: lifted
sides:
  torch: {backend: megatron}
  paddle: {backend: paddlefleet, optimizer: paddle}
needs_baseline: false
