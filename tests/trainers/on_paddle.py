"""Qwen3-MoE of PaddleFormers, with Paddle's own AdamW and clipping."""

import importlib.machinery
import sys
import types

import paddle
import paddleformers  # noqa: F401  (it looks for PaddleFleet now, and must not find what follows)
import recipe

FLEET_ONLY = {
    "paddlefleet_ops": {"is_deep_ep_available": lambda: False},
    "paddleformers.transformers.gpt_provider": {"GPTModelProvider": type("Provider", (), {"transform_rules": {}})},
}
for module, members in FLEET_ONLY.items():
    sys.modules[module] = types.ModuleType(module)
    vars(sys.modules[module]).update(members, __spec__=importlib.machinery.ModuleSpec(module, None))


def build(checkpoint, options):
    from paddleformers.transformers.qwen3_moe.modeling import Qwen3MoeForCausalLMDeprecated as Model

    config = Model.config_class.from_pretrained(checkpoint)
    config.fuse_rms_norm, config._attn_implementation, config.use_cache = False, "eager", False
    config.output_router_logits, config.router_aux_loss_coef = bool(options.aux), options.aux
    model = Model.from_pretrained(checkpoint, config=config, dtype="float32")
    for name, parameter in model.named_parameters():
        parameter.stop_gradient |= options.frozen in name
    model.train()
    return model


def train(model, options):
    optimizer = paddle.optimizer.AdamW(
        options.lr,
        beta2=0.95,
        epsilon=options.eps,
        parameters=[each for each in model.parameters() if not each.stop_gradient],
        weight_decay=float(options.decay),
        grad_clip=paddle.nn.ClipGradByGlobalNorm(options.clip) if options.clip else None,
    )
    for step in range(recipe.STEPS):
        for ids, labels, share in recipe.microbatches(step):
            loss = model(input_ids=paddle.to_tensor(ids), labels=paddle.to_tensor(labels))[0]
            (loss * (0.5 if options.means else share)).backward()
        optimizer.step()
        optimizer.clear_grad()


recipe.main(build, train)
