"""A GPU, and the catalogue of those that can be planned for from elsewhere."""

import difflib
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import yaml
from pydantic import BaseModel

from launcher import shipped
from launcher.errors import Refusal
from launcher.units import GIB, MIB

_DRIVER_SHARE = 0.015  # of the total that nvidia-smi shows, the driver keeps about this much
ONLY_NVIDIA = "launch trains on NVIDIA cards and on CPUs, and not with ROCm."
_AMD = re.compile(r"amd|radeon|instinct|^mi_?\d|^rx_?\d")
_PACKAGING = re.compile(r"nvidia|geforce|sxm\d?|pcie|hbm\de?|\d+gb?|generation|workstation|server|edition")


class Card(BaseModel, frozen=True):
    """One GPU, as NVML shows it or as the catalogue describes it."""

    index: str
    """As nvidia-smi numbers it; `1:0` is the first MIG instance of card 1."""
    name: str
    free_bytes: int
    capability: tuple[int, int]
    tflops: float | None = None
    """The catalogue's 16-bit tensor rate."""
    core_tflops: float | None = None
    """Its fp32 rate, from the cores and clock that NVML reports. It compares cards that the catalogue lacks."""
    uuid: str | None = None
    driver_cuda: int | None = None
    """The latest generation of CUDA that its driver runs."""
    unified: bool = False
    """Whether its memory is the host's RAM, as on a GB10."""

    @property
    def is_mig(self) -> bool:
        return ":" in self.index


@cache
def catalogue() -> dict[str, dict[str, Any]]:
    cards: dict[str, dict[str, Any]] = yaml.safe_load((shipped.CONF / "cards.yaml").read_text(encoding="utf-8"))
    return cards


def catalogue_card(model: str, index: int, used_gib: float = 0.0) -> Card:
    entry = catalogue().get(model.lower())
    if entry is None and _AMD.search(model.lower()):
        raise Refusal(f"hardware.gpu_model={model} is an AMD card. {ONLY_NVIDIA}")
    if entry is None:
        family = [key for key in catalogue() if key.startswith(f"{model.lower()}_")]
        close = family or difflib.get_close_matches(model.lower(), catalogue(), n=3) or catalogue()
        raise Refusal(f"hardware.gpu_model={model} is not in the catalogue.", f"Choose from: {', '.join(close)}.")
    free = entry["mib"] * MIB * (1 - _DRIVER_SHARE) - used_gib * GIB
    return Card(
        index=str(index),
        name=entry["name"],
        free_bytes=max(0, int(free)),
        capability=entry["capability"],
        tflops=entry["tflops"],
        unified=entry.get("unified", False),
    )


def relative_speeds(cards: Sequence[Card]) -> list[float] | None:
    """By one measure that all of them have."""
    for rates in ([card.tflops for card in cards], [card.core_tflops for card in cards]):
        if rates and all(rates):
            return [float(rate) for rate in rates if rate]
    return None


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", name.lower())) - {"tesla"}


def recognise(name: str) -> str | None:
    """The catalogue's key for a name that NVML reports, such as `NVIDIA A100-SXM4-40GB`.

    Any further word, such as `Ti` or `Laptop`, makes it another card, unless it only names the brand or the packaging.
    """
    if exact := next((key for key, entry in catalogue().items() if entry.get("also") == name), None):
        return exact
    words, known = _words(name), {key: _words(entry["name"]) for key, entry in catalogue().items()}
    matches = [key for key, own in known.items() if own <= words and all(map(_PACKAGING.fullmatch, words - own))]
    return max(matches, key=lambda key: len(known[key]), default=None)
