"""Qwen3-MoE of transformers in a loop of its user's. It makes the checkpoint if there is none."""

from pathlib import Path

import recipe
import torch
import transformers


def make_checkpoint(folder):
    sizes = {"hidden_size": 16, "head_dim": 8, "num_attention_heads": 4, "num_key_value_heads": 2}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12, "norm_topk_prob": True}
    config = transformers.Qwen3MoeConfig(
        vocab_size=recipe.VOCABULARY, num_hidden_layers=2, initializer_range=0.2, **sizes, **experts
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)


def build(checkpoint, options):
    if not Path(checkpoint).exists():
        make_checkpoint(checkpoint)
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    aux = {"output_router_logits": bool(options.aux), "router_aux_loss_coef": float(options.aux)}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint, dtype=torch.float32, use_cache=False, num_hidden_layers=options.layers, **eager, **aux
    )
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(options.frozen not in name)
    return model.train()


def train(model, options):
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, options.lr, (0.9, 0.95), options.eps, options.decay)
    for step in range(recipe.STEPS):
        for ids, labels, share in recipe.microbatches(step):
            labels = torch.tensor(labels)
            (model(torch.tensor(ids), labels=labels, shift_labels=labels).loss * share).backward()
        if options.clip:
            torch.nn.utils.clip_grad_norm_(trained, options.clip)
        optimizer.step()
        optimizer.zero_grad()


recipe.main(build, train)
