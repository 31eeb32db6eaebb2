"""Text and chat JSONL files as tokens. They are tokenised once, here, so that the sides cannot do it differently."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from alignment.errors import AlignError
from alignment.files import parse_json, read_json_object, read_text

Span = tuple[int, int]
Encode = Callable[[str], tuple[list[int], list[Span]]]
Render = Callable[[list[dict[str, Any]], bool], str]


class Sample(NamedTuple):
    tokens: list[int]
    trained: list[bool]  # whether predicting each token counts towards the loss


def text_samples(path: Path, checkpoint: Path | None, length: int) -> Iterator[Sample]:
    """Each line's tokens, cut to `length` inputs. A chat trains on the assistant's turns only."""
    encode, render = _encoder(checkpoint), _chat_renderer(checkpoint)
    lines = [(number, line) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]
    if not lines:
        raise AlignError(f"{path}: holds no samples")
    for number, line in lines:
        where = f"{path}, line {number}"
        text, spans = _text_and_trained_spans(parse_json(line, where), render, where)
        try:
            tokens, offsets = encode(text)
        except (UnicodeError, TypeError):
            raise AlignError(f"{where}: the text is not valid Unicode") from None
        trained = [any(start <= first < stop for start, stop in spans) for first, _ in offsets[: length + 1]]
        if not any(trained[1:]):
            raise AlignError(f"{where}: nothing to train on within data.length = {length} tokens")
        yield Sample(tokens[: length + 1], trained)


def _text_and_trained_spans(item: Any, render: Render, where: str) -> tuple[str, list[Span]]:
    if isinstance(item, dict) and isinstance(item.get("text"), str):
        return item["text"], [(0, len(item["text"]))]
    turns = item.get("messages") if isinstance(item, dict) else None
    fields = ("role", "content")
    if not isinstance(turns, list) or not all(
        isinstance(turn, dict) and all(isinstance(turn.get(field), str) for field in fields) for turn in turns
    ):
        raise AlignError(f'{where}: expected {{"text": ...}} or {{"messages": [{{"role": ..., "content": ...}}]}}')
    replies = [i for i, turn in enumerate(turns) if turn["role"] == "assistant" and i]
    return render(turns, False), [(len(render(turns[:i], True)), len(render(turns[: i + 1], False))) for i in replies]


def _encoder(checkpoint: Path | None) -> Encode:
    """The checkpoint's tokenizer; UTF-8 bytes for one that has none, such as a tiny model."""

    def encode_bytes(text: str) -> tuple[list[int], list[Span]]:
        return list(text.encode()), [(i, i + 1) for i, character in enumerate(text) for _ in character.encode()]

    if checkpoint is None:
        return encode_bytes
    if not (path := checkpoint / "tokenizer.json").exists():
        if any(checkpoint.glob("tokenizer*")):
            raise AlignError(f"{checkpoint}: data.path needs its tokenizer saved as tokenizer.json")
        return encode_bytes
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_str(read_text(path))
    except Exception as error:  # the library raises plain Exception
        raise AlignError(f"{path}: not a usable tokenizer: {error}") from None

    def encode(text: str) -> tuple[list[int], list[Span]]:
        encoding = tokenizer.encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets

    return encode


def _chat_renderer(checkpoint: Path | None) -> Render:
    from jinja2 import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    files = {path.name: path for path in checkpoint.iterdir()} if checkpoint else {}
    config_file, template_file = files.get("tokenizer_config.json"), files.get("chat_template.jinja")
    config = read_json_object(config_file) if config_file else {}
    source = read_text(template_file) if template_file else config.get("chat_template")
    if not isinstance(source, str):
        source = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
        source += "{% if add_generation_prompt %}assistant: {% endif %}"
    special = {k: v.get("content") if isinstance(v, dict) else v for k, v in config.items() if k.endswith("_token")}
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])

    def render(messages: list[dict[str, Any]], prompt: bool) -> str:
        try:
            return jinja.from_string(source).render(messages=messages, add_generation_prompt=prompt, **special)
        except TemplateError as error:
            raise AlignError(f"{checkpoint}: its chat template failed: {error}") from None

    return render
