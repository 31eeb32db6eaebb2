"""Keeping secrets out of everything that is shown or stored."""

from __future__ import annotations

import re
from collections.abc import Mapping

REDACTED = "<redacted>"
# Shorter values, such as the `false` of HF_HUB_DISABLE_IMPLICIT_TOKEN, would blank out ordinary words of a log.
MIN_SECRET_LENGTH = 6

_SECRET_NAME = re.compile(
    r"SECRET|PASSW|PASSPHRASE|CREDENTIAL|APIKEY|(TOKEN|COOKIE)(_(?!ID)|$)|(^|_)(KEY|PASS|PAT|AUTH|DSN|SK|JWT)(_|$)",
    re.IGNORECASE,
)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]+(?=@)")


def is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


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
