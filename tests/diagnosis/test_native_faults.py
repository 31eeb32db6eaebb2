"""Faults that exist only in bf16, on the real stacks. One run has them all."""

import json

import pytest

pytestmark = pytest.mark.stack

SCALED = {
    "model.layers.0.self_attn.o_proj": 1.01,
    "model.layers.0.mlp": 0.99,
    "model.layers.1.input_layernorm": 1.01,
    "model.layers.1.mlp.experts": 1.01,
    "model.layers.2.self_attn": 1.01,
}
NARROW_ACCUMULATOR = """
from megatron.core import distributed


def patch(model):
    wrapper = distributed.DistributedDataParallel
    build = wrapper.__init__

    def build_narrow(self, *args, ddp_config, **kwargs):
        ddp_config.grad_reduce_in_fp32 = False
        build(self, *args, ddp_config=ddp_config, **kwargs)

    wrapper.__init__ = build_narrow
"""


@pytest.fixture(scope="module")
def findings(benchmark, tmp_path_factory):
    (catalogue, scoring), folder = benchmark, tmp_path_factory.mktemp("native")
    (folder / "narrow.py").write_text(NARROW_ACCUMULATOR)
    sets = ("train.steps=1", f"sides.paddle.env.SCALED='{json.dumps(SCALED)}'", f"sides.torch.patch={folder}/narrow.py")
    result = scoring.run([catalogue.Fault("scaled_in_bf16", case="glm52_bf16", sets=sets)], folder / "run", "bfloat16")
    assert result["verdict"] == "diverged", result["error"]
    return result["findings"]


def test_a_scale_error_of_one_percent_is_found_going_forward_in_each_kind_of_module(findings):
    forward = [each for each in findings if each["phase"] == "forward"]
    assert [each["name"] for each in forward] == list(SCALED)
    assert all((each["cause_kind"], each["sides_at_fault"]) == ("drift", ["paddle"]) for each in forward)


def test_gradients_that_are_accumulated_in_bfloat16_are_named_by_their_dtypes(findings):
    others = {(each["phase"], each["cause"]) for each in findings if each["phase"] != "forward"}
    assert others == {("backward", "dtype: bfloat16 on torch, float32 on paddle")}
