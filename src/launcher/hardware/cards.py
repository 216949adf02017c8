"""A GPU, and the catalogue of those that can be planned for from elsewhere."""

import difflib
import re
from functools import cache
from typing import Any

import yaml
from pydantic import BaseModel

from launcher import shipped
from launcher.errors import Refusal
from launcher.units import GIB, MIB

_DRIVER_SHARE = 0.015  # of the total that nvidia-smi shows, the driver keeps about this much


class Card(BaseModel, frozen=True):
    index: str
    """As nvidia-smi numbers it; `1:0` is the first MIG instance of card 1."""
    name: str
    free_bytes: int
    capability: tuple[int, int]
    tflops: float | None = None
    uuid: str | None = None

    @property
    def is_mig(self) -> bool:
        return ":" in self.index


@cache
def catalogue() -> dict[str, dict[str, Any]]:
    cards: dict[str, dict[str, Any]] = yaml.safe_load((shipped.CONF / "cards.yaml").read_text(encoding="utf-8"))
    return cards


def catalogue_card(model: str, index: int, used_gib: float = 0.0) -> Card:
    entry = catalogue().get(model.lower())
    if entry is None:
        close = difflib.get_close_matches(model.lower(), catalogue(), n=3) or catalogue()
        raise Refusal(f"hardware.gpu_model={model} is not in the catalogue.", f"Choose from: {', '.join(close)}.")
    free = entry["mib"] * MIB * (1 - _DRIVER_SHARE) - used_gib * GIB
    return Card(
        index=str(index),
        name=entry["name"],
        free_bytes=max(0, int(free)),
        capability=entry["capability"],
        tflops=entry["tflops"],
    )


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", name.lower())) - {"tesla"}


def recognise(name: str) -> str | None:
    """The catalogue's key for a name that NVML reports, such as `NVIDIA A100-SXM4-40GB`."""
    matches = [key for key, entry in catalogue().items() if _words(entry["name"]) <= _words(name)]
    return max(matches, key=lambda key: len(_words(catalogue()[key]["name"])), default=None)
