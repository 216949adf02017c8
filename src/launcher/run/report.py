"""One self-contained page about one or several runs."""

import json
import math
from array import array
from collections import defaultdict
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from launcher.data.formats import row_format_of
from launcher.plan.schema import Plan
from launcher.plan.wording import choices, overview
from launcher.render import charts
from launcher.run.bad_rows import highest_spikes, place_of, worst_rows
from launcher.run.evaluation import has_rollouts, kept_evaluations, metric_rows, telling_answers
from launcher.run.folder import RunFolder
from launcher.run.journal import Tail, newest_first
from launcher.run.summary import summarise
from launcher.spec.dump import differences
from launcher.units import size

_CURVES = {
    "reward": "Reward",
    "eval_reward": "Evaluation reward",
    "loss": "Loss",
    "eval_loss": "Evaluation loss",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "speed": "Tokens a second",
    "kl": "KL divergence from the reference",
    "completion_tokens": "Tokens in a completion",
    "cut_off": "Share of rollouts that are cut off",
    "no_advantage": "Share of groups with no advantage",
    "logprob_gap": "Gap between the sampler's and the trainer's log-probabilities",
}
_NOT_CURVES = {"step", "tokens", "targets", "seconds", "compute_seconds", "time", "skipped", "eval_loss_before"}


def _title(name: str, plans: list[Plan]) -> str:
    """A task's own metrics go by their own names."""
    if name.endswith("accuracy") and all(row_format_of(plan.spec).sequences == 2 for plan in plans):
        name = name.replace("accuracy", "preference_accuracy")
    words = ("evaluation " + name.removeprefix("eval_") if name.startswith("eval_") else name).replace("_", " ")
    return _CURVES.get(name) or words[:1].upper() + words[1:]


def _curves(folder: RunFolder) -> dict[str, charts.Points]:
    """In one pass, holding only the numbers."""
    columns: dict[str, tuple[array[float], array[float]]] = defaultdict(lambda: (array("d"), array("d")))

    def add(name: str, step: int, value: Any) -> None:
        if isinstance(value, int | float) and math.isfinite(value):
            columns[name][0].append(step)
            columns[name][1].append(value)

    for line in Tail(folder.metrics_file).read():
        before = line.get("eval_loss_before")
        if has_rollouts(line):
            line.pop("eval_loss", None)
            add("eval_reward", 0, before and -before)
        else:
            add("eval_loss", 0, before)
        if line.get("seconds"):
            line["speed"] = line["tokens"] / line["seconds"]
        for name in line.keys() - _NOT_CURVES:
            add(name, line["step"], line[name])
    return {name: charts.thinned(*pair) for name, pair in columns.items()}


def _rollouts(folder: RunFolder) -> list[list[dict[str, Any]]]:
    """The best and the worst of one prompt, at the run's start, middle and end."""
    first_groups: dict[int, list[dict[str, Any]]] = {}
    last = next((line["step"] for line in newest_first(folder.rollouts_file)), 0)
    for line in Tail(folder.rollouts_file).read():
        part = 2 if line["step"] == last else int(2 * line["step"] > last)
        group = first_groups.setdefault(part, [])
        if not group or (group[0]["step"], group[0]["prompt"]) == (line["step"], line["prompt"]):
            group.append(line)
    ranked = [sorted(group, key=lambda line: -(line["reward"] or 0)) for group in first_groups.values()]
    return [[*group[:1], *group[1:][-1:]] for group in ranked]


def _ranks(folder: RunFolder) -> list[dict[str, Any]]:
    """Each rank as planned, with what was measured of it if the run got that far."""
    placed = json.loads(folder.placement_file.read_text(encoding="utf-8")) if folder.placement_file.exists() else []
    peaks = json.loads(folder.memory_file.read_text(encoding="utf-8"))["ranks"] if folder.memory_file.exists() else []
    by_rank = [{entry["rank"]: entry for entry in entries} for entries in (placed, peaks)]
    return [
        {"plan": rank, "placed": by_rank[0].get(rank.rank), "peak": by_rank[1].get(rank.rank)}
        for rank in folder.plan().ranks
    ]


def report_page(folders: list[RunFolder]) -> str:
    plans, curves = [folder.plan() for folder in folders], [_curves(folder) for folder in folders]
    runs = [
        {
            "name": folder.path.name,
            "differs": differs,
            "evaluations": (kept := kept_evaluations(folder)),
            "metric_rows": kept and metric_rows(kept),
            "answers": telling_answers(kept, 6),
            "rollouts": _rollouts(folder),
            "spikes": highest_spikes(folder),
            "rows": worst_rows(folder),
            "summary": summarise(folder),
            "plan": plan,
            "overview": [*overview(plan), *(("data", notice) for notice in (plan.data.notices if plan.data else ()))],
            "choices": choices(plan),
            "ranks": _ranks(folder),
        }
        for folder, plan, differs in zip(folders, plans, differences([plan.spec for plan in plans]), strict=True)
    ]
    names = dict.fromkeys([*_CURVES, *sorted({name for each in curves for name in each})])
    nothing = charts.thinned(array("d"), array("d"))
    drawn = [charts.chart(_title(name, plans), [each.get(name, nothing) for each in curves]) for name in names]
    environment = Environment(
        loader=PackageLoader("launcher.render"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"size": size, "place": place_of}
    return environment.get_template("report.html.j2").render(runs=runs, charts=list(filter(None, drawn)), frame=charts)
