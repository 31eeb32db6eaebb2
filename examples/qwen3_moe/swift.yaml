# megatron sft swift.yaml
model: model
model_type: qwen3_moe
dataset: [chat.jsonl]
template: qwen3
max_length: 256
dataset_shuffle: false
train_dataloader_shuffle: false
output_dir: output/swift

tuner_type: full
bf16: true
train_iters: 100
micro_batch_size: 2
global_batch_size: 4
lr: 1.0e-4
lr_decay_style: cosine
lr_warmup_iters: 2
min_lr: 1.0e-5
weight_decay: 0.1
clip_grad: 1.0
save_steps: 50
