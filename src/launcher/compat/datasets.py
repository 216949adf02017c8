"""The one private name of `datasets`."""

from typing import Any


def fingerprint_of(dataset: Any) -> str:
    """It changes with the content. The library documents it under this name, and it can go when that changes."""
    return str(dataset._fingerprint)
