"""Checks for in_torch.py. Each gives the released libraries one behaviour that a fork or an older release has."""

import dataclasses
import os
import sys
import types

import numpy as np
import torch
from forked_runs import JOB, refused, trained

from alignment.patches.megatron import float32
from alignment.patches.registry import wrap

ONE_STEP = {"recipe": dataclasses.replace(JOB.recipe, steps=1), "steps": (1,), "last_step": 1}


def gradients(dump):
    return {key.name: tensor.read() for key, tensor in dump.tensors.items() if (key.kind, key.step) == ("grad", 1)}


def differing(dump, expected, factor=1):
    a, b = gradients(dump), gradients(expected)
    assert a.keys() == b.keys() and len(a) > 50
    return {name for name in a if np.linalg.norm(a[name] - factor * b[name]) > 1e-5 * factor * np.linalg.norm(b[name])}


def noted(dump, words):
    return any(words in note for note in dump.info["notes"])


def without_argument(name):
    from swift.megatron import MegatronArguments

    MegatronArguments.__dataclass_fields__.pop(name)

    @wrap(MegatronArguments, "__init__")
    def init(original, self, **arguments):
        assert name not in arguments
        original(self, **arguments)


def check_an_argument_that_ms_swift_lacks_is_left_out_unless_the_case_needs_it():
    without_argument("use_megatron_fsdp")
    assert gradients(trained(**ONE_STEP))
    without_argument("mtp_loss_scaling_factor")
    with refused("has no argument mtp_loss_scaling_factor", f"needs it to be {JOB.recipe.mtp_loss_weight}"):
        trained()


def check_gradients_are_divided_for_an_accuracy_mode_and_for_nothing_else():
    from alignment.drivers.megatron import trainer

    os.environ["USE_ACCURACY_COMPATIBLE"] = "1"
    expected, always = trained(**ONE_STEP), []
    assert not expected.info["notes"]

    @wrap(trainer, "finalize_model_grads")
    def finalize(original, model, tokens=None, **kwargs):
        original(model, None if always or os.environ["USE_ACCURACY_COMPATIBLE"] == "1" else tokens, **kwargs)

    helped = trained(**ONE_STEP)
    assert not differing(helped, expected) and noted(helped, "so align's loop did")
    always.append(True)
    faulty = trained(**ONE_STEP)
    labels = sum((tensor.read() != -100).sum() for key, tensor in faulty.tensors.items() if key.name == "labels")
    assert not differing(faulty, expected, labels) and noted(faulty, "they are sums over tokens")


def check_a_loss_from_torchs_cross_entropy_is_recorded_once():
    from mcore_bridge.model import GPTModel

    expected = trained(**ONE_STEP)

    def loss(model, labels, logits):
        return torch.nn.functional.cross_entropy(logits.permute(1, 2, 0), labels, reduction="none")

    GPTModel.compute_language_model_loss = loss
    found = trained(**ONE_STEP)
    assert found.tensors.keys() == expected.tensors.keys() and not found.info["notes"]
    losses = [key for key in found.tensors if key.name.endswith("loss.per_token") and key.kind == "output"]
    assert {key.name for key in losses} == {"loss.per_token", "mtp_loss.per_token"}
    for key in losses:
        np.testing.assert_allclose(found.tensors[key].read(), expected.tensors[key].read(), rtol=1e-5)


def check_overwritten_gradients_are_named_under_a_lift_that_a_dtype_check_lets_through():
    from megatron.core.distributed import distributed_data_parallel as module

    expected = trained(lift=True, **ONE_STEP)

    @wrap(module.DistributedDataParallel, "_make_backward_post_hook")
    def make(original, wrapper, parameter):
        add, name = original(wrapper, parameter), next(n for n, p in wrapper.named_parameters() if p is parameter)

        def replace(*args):
            assert parameter.main_grad.dtype == module.torch.float32
            parameter.main_grad.zero_()
            add(*args)

        return replace if ".local_experts." in name else add

    found = trained(lift=True, **ONE_STEP)
    named = {name for name, settings in found.settings.items() if settings.get("accumulation") == "overwritten"}
    assert named == differing(found, expected) == {name for name in gradients(found) if ".mlp.experts." in name}
    assert noted(found, "only the last one counts") and not expected.info["notes"]


def check_a_second_update_of_the_routers_bias_is_noted():
    changes = ONE_STEP | {"options": {"megatron_extra_kwargs": {"moe_router_bias_update_rate": 1e-3}}}
    assert not trained(**changes).info["notes"]

    @wrap(sys.modules["megatron.core.distributed.finalize_model_grads"], "_update_router_expert_bias")
    def twice(original, *args, **kwargs):
        original(*args, **kwargs)
        original(*args, **kwargs)

    assert noted(trained(**changes), "bias 2 times in one step")


def check_an_epsilon_in_the_indexer_loss_is_measured():
    from megatron.core.transformer.experimental_attention_variant import dsa_masking

    # That the released loss gets no note is checked wherever a dump must have none.
    wrap(dsa_masking, "masked_log_softmax")(lambda original, *a, **k: (original(*a, **k).exp() + 1e-9).log())
    assert noted(trained(**ONE_STEP), "indexer loss adds 1e-09")


def check_a_trainer_that_expects_two_wrappers_runs_with_one():
    from swift.megatron.trainers import MegatronTrainer

    released = MegatronTrainer.forward_step
    float32.fit_trainer()
    assert MegatronTrainer.forward_step is released
    MegatronTrainer.forward_step = lambda self, batches, model: (model.module.module, model(batches))
    float32.fit_trainer()

    class Wrapper(torch.nn.Module):
        def __init__(self, module):
            super().__init__()
            self.module = module

        def forward(self, x):
            return self.module(x) + 1

    model = torch.nn.Identity()
    assert MegatronTrainer.forward_step(None, 0, Wrapper(model)) == (model, 1)
    assert MegatronTrainer.forward_step(None, 0, Wrapper(Wrapper(model))) == (model, 2)


def check_a_float32_copy_keeps_what_the_bf16_wrapper_sets():
    from megatron.core.transformer.module import Float16Module

    settings = {"bf16": False, "fp16": False, "virtual_pipeline_model_parallel_size": None, "rate": 1e-3}
    config = types.SimpleNamespace(**settings)
    assert float32.keep_half_precision_settings(config) == {}

    @wrap(Float16Module, "__init__")
    def init(original, wrapper, config, module):
        original(wrapper, config, module)
        config.rate = 0.0

    assert float32.keep_half_precision_settings(config) == {"rate": 0.0}
    assert vars(config) == settings | {"rate": 0.0}


def check_what_an_older_bridge_lacks_is_refused_by_name():
    import mcore_bridge
    from mcore_bridge.config import parser
    from mcore_bridge.model import GPTModel, modules

    del modules.AbsorbedMLASelfAttention, parser.config_mapping["dsa_indexer_topk_freq"]
    GPTModel._postprocess = lambda helper: helper.save_nothing_to_tracker()
    with refused(f"mcore-bridge {mcore_bridge.__version__}", "absorbed MLA", "index_topk_freq is 2", "save_nothing_to"):
        trained()
