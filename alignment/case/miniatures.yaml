# The config.json of each type that the reference model builds. Keys that the stacks default differently are spelt out.
llama: &base
  model_type: llama
  architectures: [LlamaForCausalLM]
  vocab_size: 288
  hidden_size: 64
  intermediate_size: 96
  num_hidden_layers: 4
  num_attention_heads: 4
  num_key_value_heads: 2
  max_position_embeddings: 1024
  hidden_act: silu
  rms_norm_eps: 1.0e-5
  rope_theta: 10000.0
  attention_bias: false
  attention_dropout: 0.0
  tie_word_embeddings: false
  pad_token_id: null
  bos_token_id: null
  eos_token_id: 256

glm4_moe:
  <<: *base
  model_type: glm4_moe
  architectures: [Glm4MoeForCausalLM]
  head_dim: 16
  attention_bias: true
  use_qk_norm: false
  partial_rotary_factor: 0.5
  moe_intermediate_size: 32
  n_routed_experts: 4
  n_shared_experts: 1
  num_experts_per_tok: 2
  first_k_dense_replace: 1
  n_group: 1
  topk_group: 1
  routed_scaling_factor: 2.5
  norm_topk_prob: true
  num_nextn_predict_layers: 0

deepseek_v3: &latent
  <<: *base
  model_type: deepseek_v3
  architectures: [DeepseekV3ForCausalLM]
  rms_norm_eps: 1.0e-6
  num_key_value_heads: 4
  q_lora_rank: 32
  kv_lora_rank: 16
  qk_nope_head_dim: 24
  qk_rope_head_dim: 8
  v_head_dim: 32
  rope_interleave: true
  moe_intermediate_size: 32
  n_routed_experts: 4
  n_shared_experts: 1
  num_experts_per_tok: 2
  first_k_dense_replace: 1
  n_group: 1
  topk_group: 1
  routed_scaling_factor: 2.5
  norm_topk_prob: true
  scoring_func: sigmoid
  topk_method: noaux_tc
  num_nextn_predict_layers: 0

glm_moe_dsa:
  <<: *latent
  model_type: glm_moe_dsa
  architectures: [GlmMoeDsaForCausalLM]
  rms_norm_eps: 1.0e-5
  index_topk: 16
  index_head_dim: 16  # at least twice qk_rope_head_dim, which Megatron needs
  index_n_heads: 32  # with few heads ReLU leaves many scores at exactly zero, and ties decide
  index_topk_freq: 2  # full, shared, full, shared: both stages of PP2 start on a full indexer
  index_skip_topk_offset: 1
  indexer_rope_interleave: true
  num_nextn_predict_layers: 1

minimax_m2:
  <<: *base
  model_type: minimax_m2
  architectures: [MiniMaxM2ForCausalLM]
  head_dim: 16
  intermediate_size: 32
  num_local_experts: 4
  num_experts_per_tok: 2
  use_qk_norm: true
  scoring_func: sigmoid
  use_routing_bias: true
