model: model
model_type: glm4_moe
check_model: false
dataset: [data.jsonl]
template: glm4_5
use_chat_template: false
dataset_shuffle: false
train_dataloader_shuffle: false
dataloader_num_workers: 1
dataloader_pin_memory: false
max_length: 64
output_dir: swift_output
no_save_optim: true
no_save_rng: true

tuner_type: full
torch_dtype: float32
bf16: false
fp16: false
train_iters: 3
micro_batch_size: 1
global_batch_size: 2
lr: 1.0e-4
lr_decay_style: constant
weight_decay: 0.0
clip_grad: 0.0
adam_eps: 1.0e-8
moe_aux_loss_coeff: 0.0
megatron_extra_kwargs: {moe_router_bias_update_rate: 0.0}
cross_entropy_loss_fusion: false  # it rounds the gradient to bf16, even in float32

# These defaults need Transformer Engine or a GPU.
ddp_backend: gloo
attention_backend: unfused
padding_free: false
masked_softmax_fusion: false
gradient_accumulation_fusion: false
