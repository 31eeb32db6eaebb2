model_name_or_path: model
max_seq_len: 64
dataloader_shuffle: false
output_dir: paddle_output
save_strategy: "no"
report_to: []
device: cpu
amp_master_grad: false

max_steps: 3
per_device_train_batch_size: 1
gradient_accumulation_steps: 2
learning_rate: 1.0e-4
lr_scheduler_type: constant
weight_decay: 0.0
max_grad_norm: 0.0
adam_epsilon: 1.0e-8
adam_beta2: 0.95  # ms-swift's default. Without this line it is 0.999
