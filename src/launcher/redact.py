"""Keeping secrets out of run folders, scripts and logs."""

import os
import re

_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|API_?KEY|ACCESS_KEY|JWT)($|_)", re.IGNORECASE)
_SECRET_TEXT = re.compile(r"\bhf_[A-Za-z0-9]{30,}|(?<=://)[^/\s:@]+:[^/\s@]+(?=@)")
_SHORTEST_SECRET = 12  # shorter values are settings such as "true", and would match innocent text


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not name.endswith(("_PATH", "_FILE"))


def redact(text: str) -> str:
    """Hide hub tokens, passwords in URLs, and the values of environment variables named like secrets."""
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_SECRET and is_secret_name(name):
            text = text.replace(value, "[secret]")
    return _SECRET_TEXT.sub("[secret]", text)
