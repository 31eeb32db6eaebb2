"""Comparing a PaddleFormers recipe with an ms-swift recipe, before either is run. See docs/check.md.

defaults.yaml has each library's defaults. The settings are read from these keys, Paddle's before ms-swift's:

- tuning: `fine_tuning`; `tuner_type`.
- objective: `stage`; `rlhf_type`, else SFT, which matches `PT` with `use_chat_template: false` or `loss_scale: all`.
- lora_rank, rslora: these names; `lora_rank`, `use_rslora`.
- lora_alpha: 2 x rank, or 4 under `rslora`, whatever its `lora_alpha` is; `lora_alpha`.
- lora_dropout: always 0; `lora_dropout`.
- lora_targets: all linear layers of attention and MLP; `target_modules`, `target_regex`.
- frozen: `freeze_config`, `freeze_training`, `train_mtp_only`; `freeze_llm`, `freeze_parameters` and its `_regex` and
  `_ratio`.
- hidden_dropout, attention_dropout: `hidden_dropout_prob`, `attention_probs_dropout_prob`; these names, in
  `megatron_extra_kwargs`.
- dpo_beta, dpo_loss: `beta` and `loss_type` on both.
- fp8: `fp8`; `fp8_format`.
- precision: `compute_type`, or on the bare Trainer `bf16` and `fp16`; `bf16`, `fp16`, `torch_dtype`, where float32
  needs `fp16: false`.
- steps: `max_steps`; `train_iters`.
- epochs: `num_train_epochs`, unless `max_steps` is set; `num_train_epochs`, which overrides `train_iters`.
- truncation: `truncation_strategy` on both.
- max_length: `max_seq_len`; `max_length`, by default the model's.
- micro_batch_size: `per_device_train_batch_size`; `micro_batch_size`.
- global_batch_size: that x `gradient_accumulation_steps` x data-parallel ranks, whatever its `global_batch_size` is;
  `global_batch_size`.
- shuffle: `random_shuffle` for the command's data sets, or `dataloader_shuffle` unless `dataset_type` is `iterable`;
  `dataset_shuffle`, or without `streaming` also `train_dataloader_shuffle`.
- padding, under sequence parallel: 2 x CP x TP, more with fp8; CP x TP, more with fp8 or fused attention.
- padding_free: this name on both, and only with several rows a microbatch.
- learning_rate: `learning_rate`; `lr`, by default 1e-5.
- lr_schedule: `lr_scheduler_type`; `lr_decay_style`.
- warmup_steps: `warmup_steps`, or `warmup_ratio` rounded down, which `constant` both ignores; `lr_warmup_iters`, or
  `lr_warmup_fraction` not rounded.
- decay_steps, min_lr: `decay_steps`, and `min_lr` for cosine only; `lr_decay_iters`, `min_lr`.
- optimizer: `optim`; `optimizer`.
- adam_epsilon: `adam_epsilon`; `adam_eps`.
- clip: `max_grad_norm`; `clip_grad`.
- float32_gradients: `amp_master_grad`; `accumulate_allreduce_grads_in_fp32`, which bfloat16 turns on.
- loss_gradient_dtype, in float32: always float32; bfloat16, unless `cross_entropy_loss_fusion: false`.
- mtp_layers: `num_nextn_predict_layers` or `mtp_num_layers`, which may not differ; `mtp_num_layers`.
- mtp_loss_weight: `mtp_loss_scaling_factor` on both.
- aux_loss_weight: `router_aux_loss_coef`; `moe_aux_loss_coeff`.
- z_loss_weight: `router_z_loss_coef`; `moe_z_loss_coeff`.
- indexer_loss_weight: `dsa_indexer_loss_coeff` on both.
- router_bias_rate: `moe_router_bias_update_rate`; the same, in `megatron_extra_kwargs`.
- adam_beta1, adam_beta2, weight_decay, seed, packing, label_smoothing, deterministic_mode, use_accuracy_compatible:
  these names on both.

A Paddle recipe is for `paddleformers-cli` if it has `stage`, `fine_tuning`, `compute_type`, `train_dataset_path` or
`train_dataset_type`. Otherwise it is for the bare Trainer, which trains all weights.

Any other key is listed. It leaves the exit status alone if keys.yaml has it, or if it has its default or the same value
on both sides. Different values give 1, and the rest 2. These give 2 as well: templates of different families; models of
different names whose config.json was not found; a length or a precision that ms-swift takes from such a config; and an
optimizer other than AdamW on both sides. Without a config.json, the defaults of router_bias_rate and
indexer_loss_weight are listed as differing but leave the exit status alone, since most models have no use for them.
"""
