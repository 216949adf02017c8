"""The model card: what a result was made from, how it did, and how to load it."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from launcher.models.heads import head_of
from launcher.plan.schema import Plan
from launcher.redact import redact
from launcher.results.lineage import Ancestor, lineage
from launcher.run.checkpoints import Checkpoint
from launcher.run.evaluation import REWARD, comparison_warning, has_rollouts, kept_evaluations, metric_rows
from launcher.run.folder import RunFolder
from launcher.run.results import loss_before, step_metrics, worse_than_untuned
from launcher.spec.dump import short_yaml
from launcher.spec.run_as_model import run_behind
from launcher.spec.schema import Spec
from launcher.units import counted

UNPROVED = "It was not loaded or compared with the run's own model."


class Loading(NamedTuple):
    """How a result is loaded. Writing a result gives one, and its card shows it."""

    code: str
    """Python that loads the result in stock libraries."""
    proof: str
    """What running that code showed, in a sentence."""


def _without_folders(value: Any) -> Any:
    """A card may be published, so it names files and not where they lay."""
    if isinstance(value, dict):
        return {name: _without_folders(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_without_folders, value))
    return Path(value).name if isinstance(value, str) and value.startswith("/") else value


def _code(text: str, language: str | None = None) -> str:
    """Whatever backticks the text has, it stays code."""
    ticks = "`" * (max(map(len, re.findall("`+", text)), default=0) + (1 if language is None else 3))
    gap = " " if "`" in text else ""
    return (
        f"{ticks}{gap}{' '.join(text.split())}{gap}{ticks}"
        if language is None
        else f"{ticks}{language}\n{text.strip()}\n{ticks}"
    )


def _metrics(folder: RunFolder, checkpoint: Checkpoint) -> list[str]:
    line, before = step_metrics(folder, checkpoint.step), loss_before(folder, checkpoint)
    rows = {name: value for name, value in line.items() if name == "loss" or name.startswith("eval_")}
    rows |= {} if before is None else {"eval_loss_before": before}
    if has_rollouts(line):
        rows = {name: value for name, value in line.items() if name.startswith((REWARD, "eval_reward"))}
        rows |= {} if before is None else {"eval_reward_before": -before}
    lines = [
        "| metric | value |",
        "| --- | --- |",
        *(f"| {_code(name)} | {float(value):.4f} |" for name, value in rows.items()),
    ]
    if (kept := kept_evaluations(folder)) and kept[-1].step == checkpoint.step:
        names = [each.name for each in kept] + (["change"] if len(kept) == 2 else [])
        table = [["metric", *names], ["---"] * (len(names) + 1), *metric_rows(kept)]
        lines += ["", f"On {_code(_without_folders(kept[0].data))}, {kept[0].counts}:", ""]
        lines += [f"| {' | '.join(row)} |" for row in table]
        lines += ["", f"**{warning}**"] if (warning := comparison_warning(kept)) else []
    return lines


def _sources(spec: Spec) -> str:
    return ", ".join(_code(_without_folders(source.path or "")) for source in spec.data.entries)


def _lineage(runs: list[Ancestor]) -> list[str]:
    if len(runs) == 1:
        return []
    rows = (
        f"| {_code(each.name)} | {each.spec.objective} | {each.spec.method} | {each.steps:,} | {_sources(each.spec)} |"
        for each in runs
    )
    start = f"## Lineage\n\nFrom {_code(_without_folders(runs[0].spec.model.name))}, in this order:\n"
    return [start, "| run | objective | method | steps | data |", "| --- | --- | --- | --- | --- |", *rows, ""]


def write_card(folder: RunFolder, plan: Plan, checkpoint: Checkpoint, target: Path, loading: Loading) -> None:
    spec, step, is_adapter = plan.spec, checkpoint.step, (target / "adapter_config.json").exists()
    sources = [source.path or "" for source in spec.data.entries]
    runs = lineage(folder, spec, step)
    header: dict[str, Any] = {"tags": ["launch", spec.method]}
    if spec.model.name:
        header["library_name"] = "peft" if is_adapter else head_of(spec).library
        header["pipeline_tag"] = head_of(spec).pipeline_tag
        if spec.model.media and head_of(spec).predicts_tokens:
            header["pipeline_tag"] = f"{spec.model.media[0]}-text-to-text"
        first_base = (spec if is_adapter else runs[0].spec).model.name or ""
        header |= {} if first_base.startswith("/") else {"base_model": first_base}
    if on_hub := [each for each in sources if re.fullmatch(r"[\w.-]+/[\w.-]+", each)]:
        header["datasets"] = on_hub
    base, data = _code(_without_folders(plan.model.name)), _sources(spec)
    if (spec.model.name or "").startswith("/") and (of_run := run_behind(spec.model.name)):
        base = _code(of_run.name)
    recipe = _without_folders(spec.model_dump(mode="json", exclude={"hardware", "output_dir"}, exclude_defaults=True))
    size = f" ({plan.data.describe_size()})" if plan.data else ""
    lines = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---\n",
        f"# {'An adapter for' if is_adapter else 'A fine-tune of'} {base}\n",
        f"Trained for {counted(step, 'step')} on {data or 'the examples of its own task'}{size}.",
        "The licences of the base model and of the data apply.\n",
        *([f"**{warning}**\n"] if (warning := worse_than_untuned(folder, checkpoint)) else []),
        f"## Loading\n\n{_code(loading.code, 'python')}\n\n{loading.proof}\n",
        *_lineage(runs),
        f"## Metrics at step {step}\n",
        *_metrics(folder, checkpoint),
        f"\n## Recipe\n\n{_code(redact(short_yaml(recipe)), 'yaml')}\n",
    ]
    (target / "README.md").write_text("\n".join(lines), encoding="utf-8")
