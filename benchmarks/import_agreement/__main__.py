"""Runs the same config, tiny model and rows through `launch import` and through the tool that it was written for.

Each tool is installed from PyPI in an environment of its own. Its examples are not part of this repository.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from benchmarks.import_agreement import cases, comparing, staging
from benchmarks.import_agreement.staging import Case
from benchmarks.imports import is_in_scope
from launcher.check.report import markdown
from launcher.errors import Refusal
from launcher.importer import translate

LEAST_AGREEING, MANY_DEVICES = 20, 8
EXACT, ROUNDED = 1e-4, 1e-2
"""The largest relative gap between losses: in fp32, and where weights or optimizer state have fewer bits."""
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "DO_NOT_TRACK": "1", "WANDB_MODE": "disabled"}


@dataclass
class Verdict:
    case: Case
    faults: list[str] = field(default_factory=list)
    gap: float | None = None
    not_run: str = ""
    """Why the tool could not run it here."""
    keys: set[str] = field(default_factory=set)


class Tool:
    """The other program, which imports its libraries once and forks for each config."""

    def __init__(self, name: str, python: Path, scratch: Path) -> None:
        script = Path(__file__).with_name("in_their_environment.py")
        environment = os.environ | _OFFLINE | {"HF_HOME": str(scratch / "hf"), "TORCHDYNAMO_DISABLE": "1"}
        self.process = subprocess.Popen(
            [python, script, name], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
        )

    def run(self, folder: Path) -> dict[str, Any]:
        assert self.process.stdin and self.process.stdout
        print(folder, file=self.process.stdin, flush=True)
        while (line := self.process.stdout.readline()) and line.strip() != "done":
            pass
        result: dict[str, Any] = json.loads((folder / "theirs.json").read_bytes())
        return result


def _imported(config: dict[str, Any], folder: Path, case: Case) -> Any:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(config), encoding="utf-8")
    shared = {
        key: case.config[key] for key in ("context_parallel_size", "tensor_parallel_size") if case.config.get(key)
    }
    (folder / "for_many_devices.yaml").write_text(yaml.safe_dump(config | shared), encoding="utf-8")
    translation = translate(folder / "config.yaml")
    (folder / "recipe.yaml").write_text(translation.text(), encoding="utf-8")
    return translation


def _batches(folder: Path, theirs: dict[str, Any]) -> Iterator[str]:
    """In rows, which are packed ones where the config packs."""
    sizes = {("config.yaml", 1): theirs["batch"], ("for_many_devices.yaml", MANY_DEVICES): theirs.get("batch_on_many")}
    for (name, devices), other in sizes.items():
        spec = translate(folder / name, devices).spec()
        own = spec.train.global_batch_size or (spec.train.global_batch_tokens or 0) / spec.data.max_length
        if other and own != other:
            yield f"batch on {devices}: {own}, theirs {other}"


def judge(case: Case, tool: Tool, root: Path, folder: Path) -> Verdict:
    verdict, config = Verdict(case), staging.staged(case, root, folder)
    translation = _imported(config, folder, case)
    if "error" in (theirs := tool.run(folder)):
        return Verdict(case, not_run=theirs["error"])
    spec = translation.spec().replace({"hardware.cache_dir": str(folder / "cache")})
    verdict.faults += [*comparing.differences(spec, theirs), *_batches(folder, theirs)]
    verdict.keys = set(case.config) if theirs.get("batch_on_many") else set(config)
    verdict.keys |= set(short := staging.for_losses(case, config))
    _imported(short, trial := folder / "losses", case)
    losses, weights = comparing.train_ours(trial / "recipe.yaml", trial)
    other = {name: shape for name, shape in theirs["weights"].items() if name != "score.bias"}  # it cancels in a pair
    if weights != other:
        verdict.faults.append(
            f"weights: {sorted(name for name in weights | other if weights.get(name) != other.get(name))[:4]}"
        )
    if "error" not in (trained := tool.run(trial)):
        verdict.gap = max(abs(a - b) / abs(b) for a, b in zip(losses, trained["losses"], strict=True))
        is_rounded = spec.method in ("qlora", "lora_int8") or "8bit" in spec.train.optimizer
        if verdict.gap > (ROUNDED if is_rounded else EXACT):
            verdict.faults.append(f"losses: {losses}, theirs {trained['losses']}")
    else:
        verdict.not_run = trained["error"]
    return verdict


def _examples(tool: str, folder: Path, most: int) -> list[Case]:
    """Of those that import whole, evenly spread over the folder. Their layers must be a small Llama's or Qwen's."""
    catalogue = json.loads((folder.parent / "data/dataset_info.json").read_bytes()) if tool != "axolotl" else {}
    found = []
    for file in sorted(folder.rglob("*.y*ml")):
        try:
            if not is_in_scope(config := yaml.safe_load(file.read_bytes())) or (read := translate(file)).unsupported:
                continue
        except Refusal:
            continue
        layers = {"all-linear", *(f"{each}_proj" for each in ("q", "k", "v", "o", "gate", "up", "down"))}
        names = {each for each in read.recipe.get("lora.targets", ()) if not each.startswith("^model.layers")}
        if names <= layers and not config.get("unfrozen_parameters"):
            found.append(Case(tool, str(file.relative_to(folder)), config, catalogue))
    return found if len(found) <= most else [found[index * len(found) // most] for index in range(most)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tool", choices=("axolotl", "llama_factory"))
    parser.add_argument("python", type=Path, help="of the environment that has the tool")
    parser.add_argument("examples", type=Path, help="the examples folder of the tool's repository")
    parser.add_argument("--most", type=int, default=24, help="how many of the examples to run")
    parser.add_argument("--only", nargs="*", default=[""], help="parts of the names of cases")
    parser.add_argument("--keep", type=Path, help="a new folder for each case's files and logs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (root := (options.keep or Path(scratch)).absolute()).mkdir(exist_ok=True)
        tool, examples = (
            Tool(options.tool, options.python, root),
            _examples(options.tool, options.examples, options.most),
        )
        extra = cases.axolotl_cases(root) if options.tool == "axolotl" else cases.factory_cases(root)
        verdicts = []
        for number, case in enumerate([*examples, *extra]):
            if not any(part in case.name for part in options.only):
                continue
            try:
                verdicts.append(verdict := judge(case, tool, root, root / f"case-{number}"))
            except (Refusal, RuntimeError) as error:
                verdicts.append(verdict := Verdict(case, [f"ours fails: {error}"]))
            told = [*verdict.faults, *([f"theirs fails: {verdict.not_run}"] if verdict.not_run else [])]
            print(number, case.name, f"gap {verdict.gap}", *told, sep=" | ", file=sys.stderr, flush=True)
        tool.process.communicate()
    return _report(verdicts, examples, options.tool)


def _report(verdicts: list[Verdict], examples: list[Case], tool: str) -> int:
    rows = []
    for name, is_example in (("its examples", True), ("further keys", False)):
        some = [each for each in verdicts if (each.case in examples) == is_example]
        agreeing = [each for each in some if not each.faults and each.keys]
        gaps = sorted(each.gap for each in agreeing if each.gap is not None) or [0.0]
        differing = sum(bool(each.faults) for each in some)
        with_losses = sum(each.gap is not None for each in agreeing)
        rows.append(
            (name, len(some), len(agreeing), with_losses, differing, f"{gaps[len(gaps) // 2]:.0e}", f"{gaps[-1]:.0e}")
        )
    print(markdown(["configs", "run", "agree", "in their losses too", "differ", "median gap", "largest"], rows))
    covered = {key for each in verdicts if not each.faults for key in each.keys}
    uncovered = sorted(cases.carried_keys(tool) - covered)
    print("\nCarried over with no agreeing case:", ", ".join(uncovered) or "none")
    return int(rows[0][2] < LEAST_AGREEING or any(each.faults for each in verdicts) or bool(uncovered))


if __name__ == "__main__":
    raise SystemExit(main())
