# paddleformers-cli train paddle.yaml
model_name_or_path: model
train_dataset_type: messages
train_dataset_path: chat.jsonl
train_dataset_prob: "1.0"
eval_dataset_path: chat.jsonl
template: glm4_moe
max_seq_len: 256
random_shuffle: false
output_dir: output/paddle

stage: SFT
fine_tuning: full
do_train: true
bf16: true
fp16_opt_level: O2
max_steps: 100
per_device_train_batch_size: 2
gradient_accumulation_steps: 2
learning_rate: 1.0e-4
lr_scheduler_type: cosine
warmup_steps: 2
min_lr: 1.0e-5
weight_decay: 0.1
max_grad_norm: 1.0
save_steps: 50
