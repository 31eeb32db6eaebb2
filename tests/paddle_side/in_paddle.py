"""Checks that need Paddle itself. test_in_paddle.py runs this file in Paddle's interpreter, which has no pytest."""

import json
import tempfile
import traceback
from pathlib import Path

import numpy as np
import paddle
from safetensors.numpy import save_file

from alignment.capture.frameworks.paddle_adapter import PaddleAdapter, WatchingAdapter
from alignment.capture.frameworks.paddle_lift import lift, lift_model, remember_arguments
from alignment.dump.dtypes import decode, encode
from alignment.errors import AlignError
from alignment.patches.emulation import emulate_bfloat16
from alignment.reference.architecture import Architecture
from alignment.reference.checkpoint import load_weights
from alignment.reference.mesh import Mesh
from alignment.reference.model import functions
from alignment.reference.model.config import Config
from alignment.reference.model.decoder import CausalLM
from alignment.reference.model.indexer import KeyChoice

ADAPTER = PaddleAdapter()
SIZES = {"vocab_size": 12, "hidden_size": 8, "intermediate_size": 6, "num_hidden_layers": 1, "num_attention_heads": 4}
GLM = {**SIZES, "model_type": "glm4_moe", "num_key_value_heads": 2, "n_routed_experts": 4, "num_experts_per_tok": 2}


def leaf(values, dtype="float32"):
    tensor = paddle.to_tensor(values).astype(dtype)
    tensor.stop_gradient = False
    return tensor


def same(value):
    return value


def refusal(function, *args):
    try:
        function(*args)
    except AlignError as error:
        return str(error)
    raise AssertionError("it was accepted")


def build(config):
    return CausalLM(Config(Architecture(config), Mesh()))


def check_bfloat16_is_exported_as_bits_and_restored_by_rounding():
    like = paddle.ones([4], "bfloat16")
    values = np.array([1.0, -2.5, 1 + 3 / 256, 1 + 1 / 256], np.float32)
    raw, dtype = ADAPTER.export(ADAPTER.restore(values, like))
    assert dtype == "bfloat16"
    assert raw.tolist() == encode(values, "bfloat16").tolist()


def check_a_transposed_view_is_exported_in_its_own_order():
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert ADAPTER.export(paddle.to_tensor(values).T)[0].tolist() == values.T.tolist()


def check_an_intercept_sees_only_its_own_share_of_the_gradient():
    x, seen = leaf([1.0, 2.0]), []
    y = x * 1
    tapped = ADAPTER.intercept(y, same, lambda grad: seen.append(grad.tolist()) or grad)
    (2 * tapped + 5 * y).sum().backward()
    assert (seen, x.grad.tolist()) == ([[2, 2]], [7, 7])


def check_an_intercept_can_replace_a_value_and_its_gradient():
    x = leaf([1.0, 2.0])
    tapped = ADAPTER.intercept(x, lambda value: paddle.full_like(value, 3), lambda grad: grad + 1)
    tapped.square().sum().backward()
    assert (tapped.tolist(), x.grad.tolist()) == ([3, 3], [7, 7])


def check_watching_sees_an_inputs_gradient_only_where_no_other_code_uses_it():
    for residual, wanted in ((0, [[3, 5]]), (1, [])):
        adapter, seen = WatchingAdapter(), []
        x = leaf([1.0, 2.0]) * 1
        assert adapter.intercept(x, same, lambda grad, seen=seen: seen.append(grad.tolist()), shared=True) is x
        y = x * x + x
        adapter.leave(x, y)
        total = (y + x if residual else y).sum()
        adapter.before_backward([total])
        total.backward()
        assert seen == wanted


def check_hooks_run_outside_those_that_the_module_has():
    class Pair(paddle.nn.Layer):
        def forward(self, hidden, extra=0):
            return hidden + extra, "rest"

    module, seen = Pair(), []
    module.register_forward_pre_hook(lambda _, args: tuple(10 * each for each in args))
    module.register_forward_post_hook(lambda _, __, output: (output[0] + 100, output[1]))

    def before(call):
        seen.append((*call[0], *call[1].values())[-1].item())
        return call

    ADAPTER.hook(module, before, lambda result: seen.append(result[0].item()) or result)
    assert module(leaf(1.0))[1] == "rest"
    module(extra=5, hidden=leaf(2.0))
    assert seen == [1, 110, 2, 107]


def check_tied_scores_choose_the_lowest_positions():
    for length in (5, 58, 60):
        causal = paddle.ones([1, length, length]).tril().astype("bool")
        choice = KeyChoice(3)(paddle.zeros([1, length, length]), causal)[0].tolist()
        assert choice == [[0, -1, -1], [0, 1, -1], *[[0, 1, 2]] * (length - 2)]


def check_softmaxes_are_not_clamped():
    scores = paddle.to_tensor([0.0, -100.0])
    assert functions.log_softmax(scores).tolist() == [0, -100]
    assert functions.masked_softmax(scores, paddle.to_tensor([False, True])).tolist() == [0, 1]


def check_features_that_are_not_implemented_are_refused():
    for changes, named in [
        ({"rope_scaling": {"rope_type": "llama3"}}, "llama3"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "linear"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "factor"),
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"n_group": 3}, "n_group 3"),
        ({"model_type": "llama", "attention_bias": True}, "attention_bias"),
    ]:
        assert named in refusal(build, GLM | changes)


def check_the_load_is_proven():
    model, config = build(GLM), Config(Architecture(GLM), Mesh())
    random = np.random.default_rng(0)
    stored = {name: random.random(shape, np.float32) for name, shape in config.architecture.tensors().items()}
    key = "model.layers.0.self_attn.k_proj.weight"

    def load(tensors):
        with tempfile.TemporaryDirectory() as folder:
            save_file(tensors, Path(folder, "model.safetensors"))
            load_weights(model, config, Path(folder))

    load(stored)
    fused = model.model.layers[0].self_attn.qkv_proj.weight.numpy().reshape(8, 2, 4, 2)  # [in, kv head, q q k v, width]
    assert fused[:, :, 2].reshape(8, 4).T.tolist() == stored[key].tolist()
    assert f"{key} is missing" in refusal(load, {name: each for name, each in stored.items() if name != key})
    assert "does not fit" in refusal(load, stored | {key: stored[key].reshape(8, 4)})
    assert "NaN" in refusal(load, stored | {key: stored[key] * np.nan})
    assert "no place for extra.weight" in refusal(load, stored | {"extra.weight": stored[key]})


# The checks from here on change the process for good.


def check_emulation_rounds_results_and_gradients_once():
    def rounded(values):
        return decode(encode(values, "bfloat16"), "bfloat16")

    emulate_bfloat16()
    # Whole numbers, so that float32 sums are exact in any order.
    a, b = (np.random.default_rng(seed).integers(-99, 99, (16, 16)).astype(np.float32) for seed in (1, 2))
    x = leaf(a, "bfloat16")
    product = x @ paddle.to_tensor(b).astype("bfloat16")
    product.astype("float32").sum().backward()
    assert product.dtype == x.grad.dtype == paddle.bfloat16
    assert product.astype("float32").tolist() == rounded(a @ b).tolist() != (a @ b).tolist()
    assert x.grad.astype("float32").tolist() == rounded(np.ones_like(a) @ b.T).tolist()
    assert (x * paddle.ones([1], "float32")).dtype == paddle.float32


def check_the_lift_makes_constants_again_and_names_those_that_it_cannot():
    class Table(paddle.nn.Layer):
        def __init__(self, base):
            super().__init__()
            self.linear = paddle.nn.Linear(2, 2)
            self.register_buffer("computed", 1 / base ** paddle.arange(4, dtype="float32"))
            self.given, self.ones = paddle.to_tensor(np.float32([0.1])), paddle.ones([2])

    remember_arguments()
    model = paddle.nn.Sequential(Table(3.0))
    weight, before = model[0].linear.weight, model[0].linear.weight.numpy()
    assert lift_model(model) == ["0.given"]
    assert np.allclose(model[0].computed.numpy(), 1 / 3.0 ** np.arange(4), rtol=1e-15, atol=0)
    assert weight.dtype == model[0].given.dtype == paddle.float64 and np.array_equal(weight.numpy(), before)


def check_the_lift_widens_float32_and_nothing_else():
    lift()
    lift()
    x = paddle.arange(3)
    widened = [
        x.astype("float32"),
        x.astype(np.float32),
        x.cast(paddle.float32),
        x.to(dtype=paddle.float32),
        x.float(),
        paddle.cast(x, dtype="float32"),
        paddle.zeros([1], "float32"),
        paddle.full_like(x, 1, dtype="float32"),
        paddle.to_tensor(0.1),
        paddle.nn.functional.softmax(x.float(), dtype="float32"),
        paddle.nn.Linear(1, 1).weight,
        paddle.nn.Layer().create_parameter([1]),
    ]
    assert [each.dtype for each in widened] == [paddle.float64] * len(widened)
    assert [x.astype(name).dtype for name in ("bfloat16", "float16")] == [paddle.bfloat16, paddle.float16]


def check_the_lift_keeps_all_of_a_norms_epsilon_and_widens_targets():
    lift()
    x, nn = np.random.default_rng(0).normal(size=(3, 2, 5)) / 100, paddle.nn
    norms = {2: nn.LayerNorm(5), (1, 2): nn.GroupNorm(1, 2), (2,): nn.InstanceNorm1D(2), (0, 2): nn.BatchNorm1D(2)}
    for axes, norm in norms.items():
        lift_model(norm)
        due = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)
        assert np.allclose(norm(paddle.to_tensor(x)).numpy(), due, rtol=0, atol=1e-13), norm
    loss = nn.MSELoss()(paddle.to_tensor(x), paddle.to_tensor(np.zeros_like(x, np.float32)))
    assert np.isclose(float(loss), np.square(x).mean(), rtol=1e-14, atol=0)


def failure_of(check):
    try:
        check()
    except Exception:
        return traceback.format_exc()
    return None


if __name__ == "__main__":
    print(json.dumps({name: failure_of(each) for name, each in dict(globals()).items() if name.startswith("check_")}))
