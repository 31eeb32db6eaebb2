"""Write a tiny GLM-4.5, a byte-level tokenizer and some text into the working folder. Run by the harness's Python."""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from alignment.case.tiny import miniatures, write_tiny_weights
from alignment.reference.architecture import Architecture

END = "<|endoftext|>"
# Of equal length: PaddleFormers averages each microbatch's loss by itself, and Megatron all tokens of a step at once.
TEXTS = [
    "Two stacks train one model, and their losses part.",
    "Is it a bug, or is it only rounding? Where is it?!",
    "Each tensor is written down under a name in common",
    "and the first that differs shows where it started.",
    "A quick brown fox jumps over the lazy sleeping dog",
    "while five wizards box with jugs of liquid quartz.",
]

model = Path("model")
config = miniatures()["glm4_moe"] | {"num_hidden_layers": 2}
write_tiny_weights(Architecture(config).tensors(), 0, model / "model.safetensors")
(model / "config.json").write_text(json.dumps(config, indent=1))

alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
tokenizer.add_special_tokens([END])
tokenizer.save(str(model / "tokenizer.json"))
about = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END, "pad_token": END}
(model / "tokenizer_config.json").write_text(json.dumps(about))

rows = ({"messages": [{"role": "assistant", "content": text}]} for text in TEXTS)
Path("data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
