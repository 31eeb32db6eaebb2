"""The table of defaults and the padding rules, against the installed libraries."""

import itertools
import json
import subprocess

import pytest
import yaml

from alignment import locations
from alignment.launch.setup import Environment
from alignment.recipes import paddle, swift
from alignment.recipes.layout import Layout
from alignment.recipes.recipe import Recipe, defaults

pytestmark = pytest.mark.stack

PADDLE = """
from paddleformers.cli.hparams import DataArguments, FinetuningArguments, GeneratingArguments, ModelArguments
from paddleformers.datasets.collate import calc_padding_size
from paddleformers.transformers.configuration_utils import LlmMetaConfig
arguments = declared(DataArguments, FinetuningArguments, GeneratingArguments, ModelArguments)
model = LlmMetaConfig._get_defaults()
padding = lambda args: calc_padding_size(1, args)
"""
SWIFT = """
from alignment.patches.megatron.stack import prepare
prepare(device="cpu", accurate=False)
from mcore_bridge.config import ModelConfig
from swift.megatron.arguments import MegatronSftArguments
from swift.megatron.utils import get_padding_to
arguments, model = declared(MegatronSftArguments), declared(ModelConfig)
padding = lambda args: get_padding_to(args) or 1
"""
PROBE = """
import dataclasses, json, sys, types
default = lambda f: f.default if f.default_factory is dataclasses.MISSING else f.default_factory()
declared = lambda *classes: {{f.name: default(f) for each in classes for f in dataclasses.fields(each)}}
{imports}
paddings = [padding(types.SimpleNamespace(**arguments | given)) for given in json.loads(sys.argv[1])]
print(json.dumps([arguments, model, paddings], default=str))
"""
FP8 = {
    "paddle": [{}, {"fp8": "e4m3"}],
    "swift": [{}, {"fp8_format": "e4m3"}, {"fp8_recipe": "blockwise"}, {"attention_backend": "fused"}],
}


@pytest.mark.parametrize(
    ("stack", "framework", "imports"),
    [("paddle", "paddle", PADDLE), ("swift", "torch", SWIFT)],
    ids=["paddle", "swift"],
)
def test_defaults_and_padding_are_the_librarys(tmp_path, stack, framework, imports):
    cases = [
        {"tensor_model_parallel_size": tp, "sequence_parallel": sp, "context_parallel_size": cp, **extra}
        for tp, sp, cp, extra in itertools.product((1, 4), (False, True), (1, 2), FP8[stack])
    ]
    command = [Environment(framework).python, "-c", PROBE.format(imports=imports), json.dumps(cases)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=locations.PACKAGE.parent)
    assert done.returncode == 0, done.stderr
    arguments, model, paddings = json.loads(done.stdout.splitlines()[-1])
    tabled = defaults()[stack] | defaults()[f"{stack}_other"]
    assert {key: arguments[key] for key in tabled} == tabled
    assert {key: model[key] for key in defaults()[f"{stack}_model"]} == defaults()[f"{stack}_model"]
    for given, padding in zip(cases, paddings, strict=True):
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(given))
        recipe = Recipe(tmp_path / "recipe.yaml", stack)
        layout = Layout.of(recipe)
        settings = {"paddle": paddle, "swift": swift}[stack].resolve(recipe, layout, layout.smallest_world, {})
        assert settings["padding"].value == padding, given
