"""What a run has to work with: the hardware keys, checked against the machine where it is at hand."""

import os
from pathlib import Path

from pydantic import BaseModel

from launcher.errors import Refusal
from launcher.hardware import host
from launcher.hardware.cards import ONLY_NVIDIA, Card, catalogue_card, recognise, relative_speeds
from launcher.hardware.nvml import visible_cards
from launcher.spec.schema import DeviceType, Hardware
from launcher.units import GIB, counted, size

ASSUMED_CARD = "a100_40gb"
MOST_RANKS = 4096
_ROCM_DEVICE = Path("/dev/kfd")
_ASSUMED_RAM = 64 * GIB
# Below these shares of the best card's, a card would limit the others more than help them.
_LEAST_MEMORY, _LEAST_SPEED = 0.3, 0.15


class Node(BaseModel, frozen=True):
    """One machine, and the ranks that it is to run."""

    ranks: int
    cards: tuple[Card, ...] = ()
    """One for each rank; none on CPU."""
    cores: int | None = None
    ram_bytes: int | None = None
    shared_bytes: int | None = None
    """Free in /dev/shm."""
    host: str | None = None


class Inventory(BaseModel, frozen=True):
    """The machines that a plan is made for. `at_hand` says that they were measured, not taken from the catalogue."""

    device_type: DeviceType
    nodes: tuple[Node, ...]
    at_hand: bool
    assumptions: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def world_size(self) -> int:
        return sum(node.ranks for node in self.nodes)

    @property
    def cards(self) -> list[Card]:
        return [card for node in self.nodes for card in node.cards]


def stated_ram(hardware: Hardware, measured: int | None = None) -> int | None:
    stated = int((hardware.host_ram_gib or 0) * GIB)
    return min(filter(None, (stated, measured)), default=None)


def _stated_count(hardware: Hardware) -> int | None:
    """Devices on a node, where the keys say so."""
    counts = {
        "devices_per_node": 0 if hardware.devices_per_node == "auto" else hardware.devices_per_node,
        "gpu_ids": len(hardware.gpu_ids),
        "speeds": len(hardware.speeds),
        **{name: length for name in ("gpu_model", "gpu_used_gib") if (length := len(getattr(hardware, name))) > 1},
    }
    given = {name: count for name, count in counts.items() if count}
    if len(set(given.values())) > 1:
        listed = ", ".join(f"hardware.{name} says {count}" for name, count in given.items())
        raise Refusal(f"the keys disagree on the number of devices: {listed}.")
    if len(set(hardware.gpu_ids)) < len(hardware.gpu_ids):
        raise Refusal("hardware.gpu_ids names a card twice, and each rank needs its own.")
    count = next(iter(given.values()), None)
    if (count or 1) * hardware.node_count > MOST_RANKS:
        raise Refusal(
            f"{(count or 1) * hardware.node_count:,} devices are more than the {MOST_RANKS:,} that can be planned."
        )
    return count


def take_inventory(hardware: Hardware, *, to_run_here: bool, elsewhere: bool = False) -> Inventory:
    """For a plan alone, cards that are not at hand come from the catalogue. For a run here, they are refused.

    With `elsewhere`, as on a login node, this machine is not looked at.
    """
    count = _stated_count(hardware)
    local = hardware.node_count == 1
    if elsewhere and hardware.device_type == "cpu":
        node = Node(ranks=count or 1, ram_bytes=stated_ram(hardware) or _ASSUMED_RAM)
        return Inventory(device_type="cpu", nodes=(node,) * hardware.node_count, at_hand=False)
    if elsewhere:
        return _catalogue_inventory(hardware, count or 1)
    if hardware.device_type == "cpu":
        return _cpu_inventory(hardware, count or 1, local)
    cards = visible_cards()
    if hardware.device_type == "auto" and not (cards or hardware.gpu_model or hardware.gpu_ids):
        found = _cpu_inventory(hardware, count or 1, local)
        return found.model_copy(update={"warnings": ("No GPU is visible, so this runs on the CPU.", *_on_amd())})
    chosen = _choose(cards, hardware, count)
    models = [
        hardware.gpu_model[index % len(hardware.gpu_model)] for index in range(len(chosen) if hardware.gpu_model else 0)
    ]
    as_stated = not models or [recognise(card.name) for card in chosen] == [model.lower() for model in models]
    if chosen and (to_run_here or as_stated):
        left_out = [card for card in cards if count is None and card not in chosen and not card.is_mig]
        return _measured_inventory(hardware, chosen, local, as_stated, left_out)
    if not to_run_here:
        return _catalogue_inventory(hardware, count or 1)
    wanted = f"GPUs {', '.join(map(str, hardware.gpu_ids))}" if hardware.gpu_ids else counted(count or 1, "GPU")
    seen = ", ".join(f"{card.index} ({card.name})" for card in cards)
    raise Refusal(
        f"the hardware asks for {wanted}, and this machine shows {counted(len(cards), 'GPU')}{seen and ': ' + seen}.",
        *(() if cards else _on_amd()),
        "It will not be run on fewer devices, or on the CPU, without being asked.",
        "Use hardware=auto for what is here, hardware=2cpu to try a strategy, or `launch plan` to plan for elsewhere.",
    )


def _on_amd() -> tuple[str, ...]:
    return (f"This machine has an AMD GPU. {ONLY_NVIDIA}",) if _ROCM_DEVICE.exists() else ()


def _without_small_cards(cards: list[Card]) -> list[Card]:
    """Such as one that drives the display. Every rank's layout and precision follow the weakest card."""
    speeds = relative_speeds(cards) or [1.0] * len(cards)
    most_memory, its_speed = max(
        ((card.free_bytes, speed) for card, speed in zip(cards, speeds, strict=True)), default=(0, 0)
    )
    return [
        card
        for card, speed in zip(cards, speeds, strict=True)
        if card.free_bytes >= _LEAST_MEMORY * most_memory and speed >= _LEAST_SPEED * its_speed
    ]


def _choose(cards: list[Card], hardware: Hardware, count: int | None) -> list[Card]:
    if hardware.gpu_ids:
        by_index = {card.index.partition(":")[0]: card for card in reversed(cards)}
        wanted = [str(index) for index in hardware.gpu_ids]
        return [by_index[index] for index in wanted] if set(wanted) <= by_index.keys() else []
    if count is None:
        whole = [card for card in cards if not card.is_mig]
        named = "CUDA_VISIBLE_DEVICES" in os.environ
        return (whole if named else _without_small_cards(whole)) or cards[:1]
    if len(cards) < count:
        return []
    roomiest = sorted(cards, key=lambda card: -round(card.free_bytes / GIB))[:count]
    return [card for card in cards if card in roomiest]


def _cpu_inventory(hardware: Hardware, ranks: int, local: bool) -> Inventory:
    node = Node(ranks=ranks, cores=host.usable_cores(), ram_bytes=stated_ram(hardware, host.free_ram()))
    alike = () if local else ("Every node is like this machine.",)
    return Inventory(device_type="cpu", nodes=(node,) * hardware.node_count, at_hand=local, assumptions=alike)


def _measured_inventory(
    hardware: Hardware, cards: list[Card], local: bool, as_stated: bool, left_out: list[Card]
) -> Inventory:
    if len(cards) * hardware.node_count > 1 and any(card.is_mig for card in cards):
        raise Refusal("MIG instances cannot exchange gradients: NCCL does not support them.", "Use hardware=1gpu.")
    if not local:
        cards = [card.model_copy(update={"uuid": None}) for card in cards]
    node = Node(
        ranks=len(cards),
        cards=tuple(cards),
        cores=host.usable_cores(),
        ram_bytes=stated_ram(hardware, host.free_ram()),
        shared_bytes=host.free_shared_memory(),
    )
    warnings = [
        f"GPU {card.index} ({card.name}, {size(card.free_bytes)} free) is left out, because it would hold the others "
        "back. To use it, name the cards in hardware.gpu_ids."
        for card in left_out
    ]
    if not as_stated:
        warnings.append("The cards here are not those of hardware.gpu_model; the plan is for the real ones.")
    return Inventory(
        device_type="cuda",
        nodes=(node,) * hardware.node_count,
        at_hand=local,
        assumptions=() if local else ("Every node is like this machine.",),
        warnings=tuple(warnings),
    )


def _catalogue_inventory(hardware: Hardware, count: int) -> Inventory:
    models, used = hardware.gpu_model or (ASSUMED_CARD,), hardware.gpu_used_gib or (0.0,)
    indices = hardware.gpu_ids or range(count)
    cards = tuple(
        catalogue_card(models[at % len(models)], index, used[at % len(used)]) for at, index in enumerate(indices)
    )
    assumptions = ["Card memory comes from the catalogue."]
    if not hardware.gpu_model:
        assumptions = [f"The GPUs are not at hand, so each is taken to be an {cards[0].name}. Set hardware.gpu_model."]
    if not hardware.host_ram_gib:
        assumptions.append("Host RAM suffices. Set hardware.host_ram_gib to have it checked.")
    unified = cards[0].free_bytes if cards[0].unified else None
    node = Node(ranks=count, cards=cards, ram_bytes=stated_ram(hardware, unified))
    return Inventory(
        device_type="cuda", nodes=(node,) * hardware.node_count, at_hand=False, assumptions=tuple(assumptions)
    )
