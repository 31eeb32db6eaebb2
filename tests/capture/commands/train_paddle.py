"""`python train_paddle.py RECIPE.yaml`: GLM-4.5 on PaddleFormers' own Trainer. It knows nothing of `align`."""

import importlib.machinery
import importlib.util
import json
import sys
import types
from pathlib import Path

import numpy as np
import paddle
import paddleformers  # noqa: F401  (it looks for PaddleFleet now, and must not find a stand-in)
import yaml
from tokenizers import Tokenizer


def stand_in(name, **members):
    sys.modules[name] = types.ModuleType(name)
    vars(sys.modules[name]).update(members, __spec__=importlib.machinery.ModuleSpec(name, None))


def read_rows(folder, end):
    """The tokens that ms-swift makes of plain text. PaddleFormers wants the labels shifted already."""
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    for line in Path("data.jsonl").read_text().splitlines():
        ids = [*tokenizer.encode(json.loads(line)["messages"][0]["content"]).ids, end]
        yield {"input_ids": np.array(ids), "labels": np.array([*ids[1:], -100]), "position_ids": np.arange(len(ids))}


def main(recipe_file):
    if not importlib.util.find_spec("paddlefleet"):  # the model's module imports two names that only Fleet's path uses
        stand_in("paddlefleet_ops", is_deep_ep_available=lambda: False)
        provider = type("GPTModelProvider", (), {"transform_rules": {}})
        stand_in("paddleformers.transformers.gpt_provider", GPTModelProvider=provider)
    from paddleformers.trainer import Trainer, TrainingArguments
    from paddleformers.transformers.glm4_moe.modeling import Glm4MoeForCausalLMDeprecated as Model

    recipe = yaml.safe_load(Path(recipe_file).read_text())
    folder, length = recipe.pop("model_name_or_path"), recipe.pop("max_seq_len")
    arguments = TrainingArguments(**recipe)
    if arguments.device == "cpu":  # the Trainer waits for a GPU before it averages accumulated gradients
        paddle.device.synchronize = lambda: None
    config = Model.config_class.from_pretrained(folder)
    config.fuse_rms_norm, config._attn_implementation = False, "eager"  # the fused kernels need a GPU
    model = Model.from_pretrained(folder, config=config, dtype="float32")
    rows = [{name: row[name][:length] for name in row} for row in read_rows(folder, config.eos_token_id)]
    Trainer(model=model, args=arguments, train_dataset=rows).train()


if __name__ == "__main__":
    main(sys.argv[1])
