# The keys that `align check` does not compare, and why they cannot change its answer. Each list holds glob patterns
# that are separated by spaces. A key that is not here, is not compared and is not at its default leaves the check open.

no_effect:
  both: >
    logging_* save_* no_save_* ignore_save_* eval_* evaluation_* wandb_* swanlab_* tensorboard_* output_dir run_name
    report_to metric_for_best_model greater_is_better local_rank dataloader_num_workers dataset_num_proc disable_tqdm
    overwrite_output_dir add_version do_eval per_device_eval_batch_size
  paddle: >
    do_predict do_export prediction_loss_only log_* global_logging_interval output_signal_dir metrics_output_path
    minimum_eval_times max_evaluate_steps *_full_eval prefetch_factor download_hub copy_custom_file_list use_async_save
    load_via_cpu load_checkpoint_format convert_from_hf load_from_hf unified_checkpoint unified_checkpoint_config
    skip_memory_metrics skip_profile_timer profile profile_step_* timer count_trained_tokens pre_alloc_memory gc_interval
    data_cache packed_idx_cache_dir dataset_output_dir skip_warmup warmup_only_rank0 share_folder estimation_output_file
    ddp_find_unused_parameters nccl_comm_group_config use_cache max_new_tokens min_tokens temperature top_p
  swift: >
    check_model use_hf hub_token ddp_timeout async_save max_shard_size merge_lora create_checkpoint_symlink val_dataset
    cached_val_dataset val_dataset_shuffle dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor
    dataloader_multiprocessing_context load_from_cache_file lazy_tokenize packing_num_proc download_mode manual_gc*
    dist_ckpt_* use_persistent_ckpt_worker nccl_comm_warmup no_load_optim no_load_rng use_cpu_initialization
    ENV.PYTORCH_*ALLOC_CONF ENV.CUDA_VISIBLE_DEVICES ENV.MASTER_* ENV.NNODES ENV.NODE_RANK ENV.NPROC_PER_NODE ENV.WANDB_*
    ENV.HF_* ENV.MODELSCOPE_* ENV.*_SOCKET_IFNAME

# Kernels, memory, communication and the placement of layers.
rounding:
  both: >
    recompute_* *_fusion *_p2p_comm virtual_pipeline_model_parallel_size cp_comm_type moe_token_dispatcher_type
    moe_shared_expert_overlap moe_grouped_gemm persist_layer_norm fp32_residual_connection
  paddle: >
    device no_cuda fp16_opt_level amp_custom_*_list _attn_implementation attn_impl fa_version use_flash_attention
    use_sparse_flash_attn use_mem_eff_attn use_attn_mask_startend_row_indices use_fast_layer_norm fuse_* use_fused_*
    enable_linear_fused_grad_add high_precision_rope recompute no_recompute_layers use_recompute_mtp sharding sharding_*
    sd_* stage1_* stage2_overlap split_param *_overlap *_async_allreduce *release_grads tensorwise_offload_optimizer
    offload_optim use_expert_parallel expert_tensor_model_parallel_size hybrid_parallel_topo_order pp_seg_method
    num_empty_layers_add_in_* cp_balance_mode variable_seq_lengths partial_send_recv p2p_cache_shape clear_every_step_cache
    tensor_parallel_output moe_deep_gemm moe_use_fusion_node moe_deepep_num_sms moe_ep_barrier loss_subbatch_*
    moe_subbatch_*
  swift: >
    ddp_backend transformer_impl attn_impl dsa_kernel_backend cross_entropy_fusion_impl attention_softmax_in_fp32
    apply_query_key_layer_scaling moe_router_dtype moe_enable_deepep moe_layer_recompute use_distributed_optimizer
    use_megatron_fsdp data_parallel_sharding_strategy optimizer_cpu_offload optimizer_offload_fraction overlap_* align_*
    tp_comm_overlap expert_tensor_parallel_size decoder_*_pipeline_num_layers account_for_*_in_pipeline_split
    pipeline_model_parallel_layout microbatch_group_size_per_vp_stage cp_partition_mode mlp_padding_free
    ENV.NCCL_* ENV.CUBLAS_* ENV.NVTE_* ENV.NVIDIA_TF32_OVERRIDE ENV.CUDA_DEVICE_MAX_CONNECTIONS ENV.OMP_NUM_THREADS
    ENV.TORCHDYNAMO_DISABLE ENV.TORCH_COMPILE_DISABLE

# Files and templates, which each trainer names in its own way. `align diff` compares the batches and weights they give.
inputs:
  both: template template_backend tokenizer_name_or_path
  paddle: model_name_or_path train_dataset_path train_dataset_type input_dir use_template
  swift: model model_type mcore_model dataset cached_dataset columns data_seed use_chat_template
