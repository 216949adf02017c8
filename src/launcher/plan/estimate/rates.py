"""How fast a job's devices and their links are."""

import re
from dataclasses import dataclass

from launcher.hardware.cards import Card, catalogue, recognise
from launcher.hardware.inventory import Inventory
from launcher.plan.environment import worker_threads
from launcher.spec.schema import Precision, Spec

_GIGA, _TERA = 1e9, 1e12
_NETWORK_GBIT_A_DEVICE = 100
_UNKNOWN_CARD = {"tflops": 100.0, "flops_a_byte": 150, "pcie": 31}
CORE_FLOPS = 70 * _GIGA
"""Of a nominal CPU core. Choices go by it, so that they do not change from one launch to the next."""
_CORE_BANDWIDTH, _LOOPBACK = 6 * _GIGA, 2 * _GIGA


@dataclass(frozen=True)
class Rates:
    """Each in FLOPs or bytes a second."""

    flops: float
    memory: float
    host_link: float
    """To and from host RAM."""
    peer_link: float
    """To another device of the same node, one way."""
    has_nvlink: bool = False
    is_geforce: bool = False
    """Their tensor cores are held to half their rate, which memory easily feeds, and they cannot reach each other."""


def card_rates(card: Card, precision: Precision, tf32: bool) -> Rates:
    entry = catalogue().get(recognise(card.name) or "", {})
    # Tensor cores have at least twice the rate of the others.
    tflops = card.tflops or 2 * (card.core_tflops or 0) or _UNKNOWN_CARD["tflops"]
    memory = entry["gb_s"] * _GIGA if entry else tflops * _TERA / _UNKNOWN_CARD["flops_a_byte"]
    if precision == "fp32":
        tflops /= 2 if tf32 and card.capability >= (8, 0) else 8
    pcie = entry.get("pcie", _UNKNOWN_CARD["pcie"]) * _GIGA
    nvlink = 0 if "pcie" in card.name.lower() else entry.get("nvlink", 0) * _GIGA
    return Rates(
        tflops * _TERA, memory, pcie, nvlink or pcie, bool(nvlink), bool(re.search(r"GeForce|RTX \d0[5-9]0", card.name))
    )


def device_rates(spec: Spec, inventory: Inventory, precision: Precision) -> list[Rates]:
    """For each rank."""
    if inventory.cards:
        by_card = {card.name: card for card in inventory.cards}
        by_name = {name: card_rates(card, precision, spec.speed.tf32) for name, card in by_card.items()}
        return [by_name[card.name] for card in inventory.cards]
    cores = [(node.cores or 4 * node.ranks) / node.ranks for node in inventory.nodes for _ in range(node.ranks)]
    cores = [min(each, worker_threads(spec, inventory)) for each in cores]
    return [Rates(each * CORE_FLOPS, each * _CORE_BANDWIDTH, _CORE_BANDWIDTH, _LOOPBACK) for each in cores]


def network_rate(spec: Spec, inventory: Inventory) -> float:
    """Of one node."""
    return (spec.hardware.network_gbit or _NETWORK_GBIT_A_DEVICE * inventory.nodes[0].ranks) * _GIGA / 8
