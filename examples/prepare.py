"""`python examples/prepare.py glm45|qwen3_moe FOLDER`: two recipes, with the tiny model and the data they name."""

import json
import shutil
import sys
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from alignment.case.model_source import model_source
from alignment.case.schema import Case, Side

HERE = Path(__file__).parent
END = "<|endoftext|>"
MODELS = {
    "glm45": {"tiny": "glm4_moe", "num_hidden_layers": 2, "num_nextn_predict_layers": 0},
    "qwen3_moe": {"tiny": "qwen3_moe", "num_hidden_layers": 2, "norm_topk_prob": True},
}
SPECIAL_TOKENS = {
    "glm45": [END, "[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"],
    "qwen3_moe": [END, "<|im_start|>", "<|im_end|>"],
}


def write_model(name: str, folder: Path) -> None:
    source = model_source(Case(model=MODELS[name], sides={"a": Side(), "b": Side()}), name)
    source.write_weights(folder)
    (folder / "config.json").write_text(json.dumps(source.config | {"dtype": "bfloat16"}, indent=1))


def write_tokenizer(name: str, folder: Path) -> None:
    """One token for each byte, and those that the chat templates use."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS[name])
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    about = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END, "pad_token": END}
    (folder / "tokenizer_config.json").write_text(json.dumps(about))


def main(name: str, folder: Path) -> None:
    write_model(name, folder / "model")
    write_tokenizer(name, folder / "model")
    for file in (HERE / "chat.jsonl", *(HERE / name).glob("*.yaml")):
        shutil.copy(file, folder)


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in MODELS:
        sys.exit(__doc__)
    main(sys.argv[1], Path(sys.argv[2]))
