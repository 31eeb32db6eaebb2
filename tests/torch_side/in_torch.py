"""Checks that need torch itself. test_in_torch.py runs this file in torch's interpreter, which has no pytest.

The libraries are imported once. Each check, and each training run within it, then gets a forked process.
"""

import dataclasses
import json
import shutil
import sys
import traceback
import types
from pathlib import Path

import like_forks
import numpy as np
import torch
from forked_runs import JOB, assert_same_bits, forked, new_folder, refused, trained
from safetensors.numpy import load_file, save_file

from alignment.capture.frameworks.torch_adapter import TorchAdapter
from alignment.capture.frameworks.torch_lift import lift
from alignment.drivers import torch_runtime
from alignment.dump.dtypes import decode
from alignment.dump.keys import Key
from alignment.patches import registry as patches
from alignment.patches.megatron import accuracy, no_te, stack

ADAPTER = TorchAdapter()
BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"


def edited_checkpoint(edit):
    folder = new_folder()
    shutil.copy(Path(JOB.checkpoint, "config.json"), folder)
    tensors = load_file(Path(JOB.checkpoint, "model.safetensors"))
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")
    return str(folder)


def tapped(module, on_grad):
    entered = []

    def before(call):
        entered.append(ADAPTER.intercept(call[0][0], lambda value: value, on_grad, shared=True))
        return (entered[-1],), {}

    ADAPTER.hook(module, before, lambda output: ADAPTER.leave(entered.pop(), output))
    return module


def residual_gradient(module):
    torch.manual_seed(0)
    x = torch.randn(64, 32, requires_grad=True)
    ((module(x) + x) * torch.randn(64, 32)).sum().backward()
    return x.grad


def check_a_tap_keeps_the_order_of_gradient_sums():
    seen = []
    plain = residual_gradient(torch.nn.RMSNorm(32))
    assert torch.equal(residual_gradient(tapped(torch.nn.RMSNorm(32), lambda grad: seen.append(grad) or grad)), plain)
    residual = residual_gradient(torch.zeros_like)
    assert torch.allclose(residual + seen[0], plain, atol=1e-5)
    assert not torch.equal(residual + seen[0], plain)  # which is what a plain identity node would have given


def check_a_replaced_gradient_is_passed_on_alone():
    pinned = residual_gradient(tapped(torch.nn.RMSNorm(32), torch.ones_like))
    assert torch.equal(pinned, residual_gradient(torch.zeros_like) + 1)


def check_a_use_beside_the_main_output_keeps_its_gradient():
    class WithAuxiliaryLoss(torch.nn.Module):
        def forward(self, x):
            self.loss = 10 * x.sum()
            return x * x

    module, x = tapped(WithAuxiliaryLoss(), lambda grad: grad), torch.tensor([3.0], requires_grad=True)
    (module(x).sum() + module.loss).backward()
    assert x.grad.item() == 16


def check_bf16_survives_export_and_restore():
    tensor = torch.randn(3, 5).bfloat16().t()
    raw, dtype = ADAPTER.export(tensor)
    restored = ADAPTER.restore(decode(raw, dtype), tensor)
    assert dtype == "bfloat16" and torch.equal(restored, tensor) and restored.stride() == tensor.stride()


def check_the_lift_widens_every_request_but_leaves_narrow_casts_and_bytes():
    seen = []

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            seen.append(grad.to(torch.float32))
            return grad

    lift()
    x = torch.ones(2, dtype=torch.float32, requires_grad=True)
    Custom.apply(x).sum().backward()
    requests = [x, x.float(), x.type(torch.float32), x.softmax(0, dtype=torch.float), torch.tensor(0.1), seen[0]]
    assert {tensor.dtype for tensor in requests} == {torch.float64}
    assert x.bfloat16().dtype == torch.bfloat16
    assert torch.tensor([0x3F800000], dtype=torch.int32).view(torch.float32).tolist() == [1.0]


def check_installed_te_and_apex_are_hidden():
    from megatron.core import optimizer
    from megatron.core.extensions import transformer_engine

    assert any(Path(folder, "transformer_engine").is_dir() for folder in sys.path)
    assert not transformer_engine.HAVE_TE and optimizer.Adam is torch.optim.AdamW


def check_te_that_was_imported_first_is_refused():
    sys.modules["transformer_engine"] = types.ModuleType("transformer_engine")
    with refused("transformer_engine was imported before"):
        no_te.hide_packages.__wrapped__()


def check_a_te_module_in_the_model_is_named():
    patch = new_folder() / "patch.py"
    patch.write_text(
        "import torch\n"
        "Linear = type('Linear', (torch.nn.Module,), {'__module__': 'transformer_engine.pytorch'})\n"
        "def patch(model):\n"
        "    model.decoder.layers[1].self_attention.linear_proj = type('Mine', (Linear,), {})()\n"
    )
    with refused("decoder.layers.1.self_attention.linear_proj is Mine"):
        trained(patch=str(patch))


def check_a_stack_that_has_the_patches_already_computes_the_same():
    expected = trained()
    accuracy.install()
    for module in (no_te, accuracy):
        for name in patches.applied():
            owner, _, function = name.partition(".")
            if module.__name__.endswith(owner) and function != "placeholder_classes":
                getattr(module, function).__wrapped__()
    assert_same_bits(trained(), expected)


def check_a_fused_norm_keeps_its_name_where_it_exists():
    from mcore_bridge import GPTBridge

    asked = []
    GPTBridge._set_state_dict = lambda bridge, module, key: asked.append(key)
    no_te.standalone_norm_names.__wrapped__()
    for linear in (types.SimpleNamespace(layer_norm_weight=torch.ones(1)), types.SimpleNamespace()):
        layer = types.SimpleNamespace(mlp=types.SimpleNamespace(linear_fc1=linear))
        GPTBridge._set_state_dict(None, layer, "mlp.linear_fc1.layer_norm_weight")
    assert asked == ["mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight"]


def check_a_head_that_the_bridge_skips_in_silence_is_an_error():
    with refused("output_layer.weight was not filled"):
        trained(checkpoint=edited_checkpoint(lambda tensors: tensors.pop("lm_head.weight")))


def check_a_missing_tensor_is_named():
    with refused("q_b_proj.weight", "lacks"):
        trained(checkpoint=edited_checkpoint(lambda tensors: tensors.pop("model.layers.1.self_attn.q_b_proj.weight")))


def check_an_unused_tensor_is_named():
    with refused("model.extra is in no part of the model"):
        trained(checkpoint=edited_checkpoint(lambda tensors: tensors.update({"model.extra": np.ones(2, np.float32)})))


def check_a_tensor_loaded_into_the_wrong_place_is_named():
    from mcore_bridge import GPTBridge

    @patches.wrap(GPTBridge, "load_weights")
    def load(original, bridge, chunks, folder):
        original(bridge, chunks, folder)
        fused = chunks[0].decoder.layers[0].mlp.linear_fc1.weight
        fused.data = fused.data.roll(len(fused) // 2, 0)

    with refused("model.layers.0.mlp.gate_proj.weight is exported with other values"):
        trained()


def check_bad_options_are_refused():
    for options, message in [
        ({"cross_entropy_loss_fuson": True}, "did you mean 'cross_entropy_loss_fusion'"),
        ({"lr": 1.0}, "lr cannot be set here"),
        ({"enable_dft_loss": True}, "would have no effect"),
        ({"megatron_extra_kwargs": {"hidden_dropot": 0}}, "did you mean 'hidden_dropout'"),
    ]:
        with refused("sides.torch.options", message):
            trained(options=options)


def check_capturing_a_step_changes_no_bit_of_the_next():
    for precision in ("float32", "bfloat16"):
        both, second = (trained(dtype=precision, steps=steps) for steps in [(1, 2), (2,)])
        assert_same_bits(both, second)


def check_isolation_against_itself_changes_no_bit():
    for precision in ("float32", "bfloat16"):
        free = trained(dtype=precision)
        assert_same_bits(trained(dtype=precision, isolate=str(free.path)), free)


def check_selective_recompute_changes_no_bit():
    options = {"recompute_granularity": "selective", "recompute_modules": ["moe", "mlp"]}
    assert_same_bits(trained(options=options), trained())


def check_the_accuracy_switch_is_all_that_departs_from_stock():
    recipe = dataclasses.replace(JOB.recipe, pad_multiple=None)
    stock = trained(dtype="bfloat16", use_accuracy_compatible=False, deterministic_mode=False, recipe=recipe)
    ours = trained(dtype="bfloat16", recipe=dataclasses.replace(recipe, pad_multiple=4))
    assert not [name for name in stock.info["patches"] if name.startswith("accuracy.")]
    assert [dump.tensors[Key(1, None, "weight", BIAS)].dtype for dump in (stock, ours)] == ["bfloat16", "float32"]
    assert [dump.tensors[Key(1, 0, "batch", "labels")].shape[1] for dump in (stock, ours)] == [21, 24]
    assert [dump.info["determinism"]["deterministic_algorithms"] for dump in (stock, ours)] == [False, True]


def check_ties_go_to_the_lowest_position_at_any_length():
    from megatron.core.transformer.experimental_attention_variant import dsa

    accuracy.stable_ties()
    for length in (58, 60):
        q, k, weights = torch.zeros(length, 1, 2, 4), torch.zeros(length, 1, 4), torch.ones(length, 1, 2)
        assert dsa.fused_qk_topk_naive(q, k, weights, 16)[1][0, -1].tolist() == list(range(16))


CHECKS = {name: check for name, check in (globals() | vars(like_forks)).items() if name.startswith("check_")}


def failure_of(name):
    try:
        CHECKS[name]()
    except Exception:
        return traceback.format_exc()
    return None


if __name__ == "__main__":
    with torch_runtime.importing():
        stack.prepare(device="cpu", accurate=False)
        import alignment.drivers.megatron.trainer  # noqa: F401
    print(json.dumps({name: forked(failure_of, name) for name in CHECKS}))
