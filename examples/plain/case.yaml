# align run examples/plain/case.yaml --no-baseline
description: Two plain scripts for one model of no library, with other names, fused weights and transposes.
train: {steps: 3}
sides:
  torch:
    command: ["{python}", train_torch.py]
    python: ../../.envs/torch/bin/python
  paddle:
    command: ["{python}", train_paddle.py]
    python: ../../.envs/paddle/bin/python
