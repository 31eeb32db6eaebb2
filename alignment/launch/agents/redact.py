"""Keeping secrets out of everything that is shown or stored."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping

REDACTED = "<redacted>"
# Shorter values, such as the `false` of HF_HUB_DISABLE_IMPLICIT_TOKEN, would blank out ordinary words of a log.
MIN_SECRET_LENGTH = 6

_SECRET_NAME = re.compile(
    r"SECRET|PASSW|PASSPHRASE|CREDENTIAL|APIKEY|(TOKEN|COOKIE)(_(?!ID)|$)|(^|_)(KEY|PASS|PAT|AUTH|DSN|SK|JWT)(_|$)",
    re.IGNORECASE,
)
# A library's option. Narrower than a variable's name: `moe_token_dispatcher_type` and `pad_token` hold no secret.
_SECRET_OPTION = re.compile(
    r"(secret|password|(api|access|secret|private)_?key|(?<!bos_)(?<!eos_)(?<!pad_)(?<!unk_)(?<!per_)token)$",
    re.IGNORECASE,
)
# Every NAME=VALUE of a command line's word, and every `NAME: VALUE` of the YAML in it.
_ASSIGNMENT = re.compile(r"""(\w+)(?:=(?=(.*))|["']?:\s+["']?([^\s,}"']+))""", re.DOTALL)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]+(?=@)")


def is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def option_secrets(options: object) -> Iterator[dict[str, str]]:
    """The secrets among a side's `options`, at any depth, each as a table for `Redactor`."""
    for name, value in options.items() if isinstance(options, Mapping) else ():
        if isinstance(value, str) and _SECRET_OPTION.search(name):
            yield {"SECRET": value}
        yield from option_secrets(value)


def assigned_secrets(words: Iterable[str]) -> Iterator[dict[str, str]]:
    """The same for a command line, as in `--set sides.torch.options.hub_token=VALUE`."""
    for word in words:
        for name, assigned, in_yaml in _ASSIGNMENT.findall(word):
            yield from option_secrets({name: assigned or in_yaml})


class Redactor:
    """Removes from text the values of an environment's secret variables, and the login of any URL."""

    def __init__(self, *environments: Mapping[str, str]) -> None:
        values = [value for environment in environments for name, value in environment.items() if is_secret(name)]
        # Logs are read a line at a time, so each line of a key counts by itself.
        lines = {line.strip() for value in values for line in value.splitlines()}
        self._secrets = sorted((line for line in lines if len(line) >= MIN_SECRET_LENGTH), key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, REDACTED)
        return _URL_LOGIN.sub(REDACTED, text)

    def variable(self, name: str, value: str) -> str:
        return REDACTED if is_secret(name) else self(value)
