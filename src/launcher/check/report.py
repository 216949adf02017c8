"""The check's report: Markdown to paste into a bug report, with no host name, card id or secret in it."""

import platform
import socket
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from launcher.check.result import Result
from launcher.hardware import host
from launcher.hardware.cards import Card
from launcher.hardware.nvml import driver_version
from launcher.plan.readiness import installed_torch
from launcher.redact import redact
from launcher.units import duration, size

_PACKAGES = ("launcher", "transformers", "peft", "bitsandbytes", "deepspeed", "accelerate", "trl", "liger-kernel")
_LOG_LINES = 40


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows))


def _machine(cards: list[Card]) -> list[tuple[str, str]]:
    kinds = Counter(f"{card.name} (compute capability {card.capability[0]}.{card.capability[1]})" for card in cards)
    devices = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    versions = [
        f"{name} {found.version}" for name in _PACKAGES for found in list(metadata.distributions(name=name))[:1]
    ]
    return [
        ("date", time.strftime("%Y-%m-%d")),
        ("devices", f"{devices}; driver {driver_version()}" if cards else "the CPU, which shows nothing about GPUs"),
        ("host", f"{host.usable_cores()} {platform.machine()} cores, {size(host.free_ram())} of RAM free"),
        ("software", f"Python {platform.python_version()}, torch {installed_torch().version}, {', '.join(versions)}"),
    ]


@dataclass
class Section:
    """The results of one part."""

    results: list[Result] = field(default_factory=list)
    seconds: float | None = None
    """None until the part has ended."""


class Report:
    """Collects the parts' results as they come, and gives them as Markdown."""

    def __init__(self, cards: list[Card], scratch: Path) -> None:
        self.machine = _machine(cards)
        self.sections: dict[str, Section] = {}
        self.private = {str(scratch): "TMP", f"{Path.home()}/": "~/", f" on {socket.gethostname()}": " on HOST"}
        self.private |= {card.uuid: f"GPU-{card.index}" for card in cards if card.uuid}

    def count(self, outcome: str) -> int:
        return sum(result.outcome == outcome for section in self.sections.values() for result in section.results)

    def summary(self) -> str:
        return f"{self.count('passed')} passed, {self.count('FAILED')} failed, {self.count('skipped')} skipped"

    def text(self) -> str:
        blocks = ["# launch check", f"{self.summary()}.", markdown(("machine", ""), self.machine)]
        for part, section in self.sections.items():
            blocks.append(f"## {part} ({'unfinished' if section.seconds is None else duration(section.seconds)})")
            rows = [(each.name, each.outcome, each.detail.replace("|", "\\|")) for each in section.results]
            blocks.append(markdown(("check", "outcome", "measured"), rows))
            for result in section.results:
                if lines := result.log.strip().splitlines()[-_LOG_LINES:]:
                    blocks.append(f"{result.name}:\n\n" + "\n".join(f"    {line}" for line in lines))
        text = redact("\n\n".join(blocks) + "\n")
        for private, shown in self.private.items():
            text = text.replace(private, shown)
        return text
