# What each trainer takes for a key that a recipe leaves out: the defaults of PaddleFormers 1.2.0's argument classes,
# and of ms-swift 4.6.0's MegatronSftArguments. A test holds them against the installed libraries.
paddle:
  model_name_or_path: null
  fine_tuning: LoRA
  compute_type: bf16
  bf16: false
  fp16: false
  fp8: null
  amp_master_grad: true
  deterministic_mode: false
  seed: 42
  max_steps: -1
  max_seq_len: 4096
  per_device_train_batch_size: 8
  gradient_accumulation_steps: 1
  global_batch_size: -1
  packing: false
  padding_free: false
  random_shuffle: true
  dataloader_shuffle: true
  learning_rate: 5.0e-5
  lr_scheduler_type: linear
  min_lr: 0.0
  warmup_steps: 0
  warmup_ratio: 0.0
  decay_steps: null
  optim: adamw
  adam_beta1: 0.9
  adam_beta2: 0.999
  adam_epsilon: 1.0e-8
  weight_decay: 0.0
  max_grad_norm: 1.0
  num_nextn_predict_layers: 0
  mtp_num_layers: 0
  router_aux_loss_coef: 0.0
  moe_router_bias_update_rate: 0.0
  dsa_indexer_loss_coeff: 0.01
  tensor_model_parallel_size: -1
  pipeline_model_parallel_size: -1
  context_parallel_size: -1
  expert_model_parallel_size: -1
  sep_parallel_size: -1
  sequence_parallel: false

swift:
  model: null
  tuner_type: full
  torch_dtype: null
  bf16: null
  fp16: null
  fp8_format: null
  fp8_recipe: delayed
  main_grads_dtype: fp32
  accumulate_allreduce_grads_in_fp32: false
  cross_entropy_loss_fusion: true
  calculate_per_token_loss: null
  attention_backend: flash
  seed: 42
  train_iters: null
  num_train_epochs: null
  max_length: null
  micro_batch_size: 1
  global_batch_size: 16
  packing: false
  padding_free: true
  dataset_shuffle: true
  train_dataloader_shuffle: true
  lr: null
  lr_decay_style: cosine
  min_lr: 0
  lr_warmup_iters: 0
  lr_warmup_fraction: null
  lr_decay_iters: null
  optimizer: adam
  adam_beta1: 0.9
  adam_beta2: 0.95
  adam_eps: 1.0e-8
  weight_decay: 0.1
  clip_grad: 1.0
  mtp_num_layers: null
  mtp_loss_scaling_factor: 0.1
  moe_aux_loss_coeff: 0.0
  dsa_indexer_loss_coeff: 0.0
  tensor_model_parallel_size: 1
  pipeline_model_parallel_size: 1
  context_parallel_size: 1
  expert_model_parallel_size: 1
  sequence_parallel: false

# Defaults of the model's configuration, which no argument class declares.
paddle_model:
  mtp_loss_scaling_factor: 0.1

swift_model:
  moe_router_bias_update_rate: 1.0e-3
  dsa_indexer_rotary_interleaved: false
  moe_router_score_function: softmax
  qk_layernorm: false
