"""What the parts share: the devices, a tiny model with its data, and ways to train and read runs."""

import subprocess
import tempfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from launcher.check import reference, tiny
from launcher.check.batch import ERROR_FILE, LAUNCH
from launcher.check.result import Failed
from launcher.hardware.inventory import take_inventory
from launcher.hardware.nvml import visible_cards
from launcher.plan.planner import make_plan
from launcher.run.create import new_folder, write_plan
from launcher.run.folder import RunFolder
from launcher.run.lifetime import die_with_parent
from launcher.spec.compose import compose
from launcher.tasks.causal_lm.workload import language_facts
from launcher.tasks.inputs import prepare_data

# Of a loss against plain fp32 PyTorch on the CPU.
EXACT, ROUNDED = 1e-4, 0.05


class Bench:
    """Each part of the check gets one, for scratch folders and for short runs on this machine's devices."""

    def __init__(self, device: str, scratch: Path) -> None:
        self.device, self.scratch = device, scratch
        self.cards = visible_cards() if device == "cuda" else []
        self.devices = len(self.cards) or 2
        self.half = "bf16" if all(card.capability >= (8, 0) for card in self.cards) else "fp16"
        self.rows = tiny.rows(reference.ROWS)

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def hardware(self, ranks: int) -> list[str]:
        devices = [f"hardware.device_type={self.device}", "hardware.nodes=1", f"hardware.devices_per_node={ranks}"]
        return [*devices, f"hardware.cache_dir={self.scratch}"]

    @cached_property
    def tiny_model(self) -> Path:
        return tiny.save_model(self.folder())

    @cached_property
    def tiny_job(self) -> list[str]:
        """The keys that train the tiny model as `reference` does."""
        data = tiny.write_jsonl(self.folder() / "rows.jsonl", self.rows)
        return [
            f"model.name={self.tiny_model}",
            f"data.path={data}",
            "eval.size=0",
            "speed.tf32=false",
            *reference.SETTINGS,
        ]

    def plan(self, settings: Sequence[str], folder: Path | None = None) -> Path:
        """A folder for `run_together`. If it holds a checkpoint, the run goes on from that."""
        spec = compose([*settings, f"output_dir={folder or self.folder()}"])
        plan = make_plan(
            spec, take_inventory(spec.hardware, to_run_here=True), language_facts(spec, prepare_data(spec).facts)
        )
        write_plan(run := new_folder(spec, ""), plan)
        return run.path

    def launch(self, *arguments: object) -> str:
        """The real command, and what it prints."""
        done = subprocess.run(
            [*LAUNCH, *map(str, arguments)],
            capture_output=True,
            text=True,
            errors="replace",
            preexec_fn=die_with_parent,
        )
        if done.returncode:
            raise Failed(f"launch ended with code {done.returncode}", done.stdout + done.stderr)
        return done.stdout


def steps_of(run: Path) -> list[dict[str, Any]]:
    if (error := run / ERROR_FILE).exists():
        raise Failed(error.read_text().strip().splitlines()[-1], error.read_text())
    return RunFolder(run).metrics()


def losses(steps: Sequence[dict[str, Any]]) -> list[float]:
    """Up to the first step that fp16's loss scaling skipped, which shifts the rest."""
    skipped = [index + 1 for index, step in enumerate(steps) if step.get("skipped")]
    return [step["loss"] for step in steps[: min(skipped, default=None)]]
