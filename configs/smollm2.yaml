description: Pretrained SmolLM2-135M-Instruct on real text
# Paddle's embedding gives zeros for the padding id, which in this checkpoint also ends each turn.
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, pad_token_id: null}
data: {path: data/chat.jsonl, length: 96}
train: {steps: 3, micro_batch_size: 1, lr: 1.0e-5, weight_decay: 0.1, clip_grad: 1.0}
precision: lifted
sides:
  torch: {backend: megatron}
  paddle: {backend: paddleformers}
capture: {steps: [1]}  # a step's tensors take 4 GB a side in float64
heavy: true
