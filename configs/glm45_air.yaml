description: GLM-4.5-Air in miniature, on PaddleFormers' own classes
model: {tiny: glm4_moe}
data: {seed: 0, length: 57}
train: {steps: 3, lr: 1.0e-3, weight_decay: 0.1, clip_grad: 1.0}
precision: lifted
sides:
  torch: {backend: megatron}
  paddle: {backend: paddleformers}
