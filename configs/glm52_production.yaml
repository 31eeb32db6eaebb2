description: GLM-5.2 in miniature, with pipelines, sharded optimizers, packed rows, expert balancing and a resume
# Each of the four virtual stages has to start on a layer with its own indexer.
model: {tiny: glm_moe_dsa, num_hidden_layers: 8, num_nextn_predict_layers: 2}
data: {seed: 0, length: 57}
train:
  steps: 3
  microbatches: 4
  lr: 1.0e-3
  weight_decay: 0.1
  clip_grad: 1.0
  indexer_loss_weight: 0.01
  aux_loss_weight: 1.0e-4
  router_bias_update_rate: 1.0e-3
  packing: true
  resume_after: 2
precision: lifted
sides:
  torch: {backend: megatron, parallel: {ep: 2, pp: 2, vpp: 2, sharded_optimizer: true}}
  paddle: {backend: paddle, parallel: {ep: 2, pp: 2, sharded_optimizer: true}}
