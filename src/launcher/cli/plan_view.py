"""The plan and the placement, drawn."""

import json
from itertools import groupby

from rich.text import Text

from launcher import units
from launcher.cli.screen import say, show, table
from launcher.errors import Refusal
from launcher.plan.schema import Plan, RankPlan
from launcher.plan.wording import choices, overview, predictions
from launcher.run.folder import RunFolder
from launcher.terminal import printable
from launcher.units import size

_BAR = 24
_COLOURS = {
    "weights": "blue",
    "gradients": "cyan",
    "optimizer": "magenta",
    "activations": "green",
    "logits": "yellow",
    "buffers": "red",
    "sampler": "bright_blue",
    "cache": "bright_green",
}


def _bar(rank: RankPlan) -> Text:
    bar, total = Text(), 0
    scale = _BAR / max(rank.capacity_bytes, rank.peak_bytes + rank.headroom_bytes, 1)
    for name, value in (*rank.parts.items(), ("headroom", rank.headroom_bytes)):
        total += value
        bar.append(("▒" if name == "headroom" else "█") * (round(total * scale) - len(bar)), _COLOURS.get(name))
    return bar.append("·" * (_BAR - len(bar)), "dim")


def _memory(plan: Plan) -> None:
    drawn = table("ranks", "device", "share", "memory", "needs", "has", right=("share", "needs", "has"))
    alike = [
        list(group)
        for _, group in groupby(plan.ranks, lambda r: (r.device, r.peak_bytes, round(r.capacity_bytes / units.GIB, 1)))
    ]
    for group in alike:
        first = group[0]
        numbers = str(first.rank) + (f"-{group[-1].rank}" if len(group) > 1 else "")
        device = f"GPU {first.gpu_index}: {first.device}" if first.gpu_index and len(group) == 1 else first.device
        need = first.peak_bytes + first.headroom_bytes
        drawn.add_row(numbers, device, f"{first.share:.1%}", _bar(first), size(need), size(first.capacity_bytes))
    show(drawn)
    tightest = max(plan.ranks, key=lambda rank: rank.peak_bytes + rank.headroom_bytes - rank.capacity_bytes)
    legend = Text()
    for name, value in tightest.parts.items():
        legend.append((f"{name} {size(value)}, " if value else ""), _COLOURS[name])
    limit = f" of {size(plan.host_capacity_bytes)}" if plan.host_capacity_bytes else ""
    totals = table("", "")
    totals.add_row(f"rank {tightest.rank}", legend.append(f"headroom {size(tightest.headroom_bytes)}"))
    totals.add_row("host RAM", f"{size(plan.host_peak_bytes)}{limit} on a node")
    totals.add_row("disk", f"{size(plan.disk_bytes)} for checkpoints and the result")
    if plan.least_bytes:
        totals.add_row("at least", f"{size(plan.least_bytes)} on each device would do, with less speed")
    for row in predictions(plan):
        totals.add_row(*row)
    show(totals)


def show_plan(plan: Plan) -> None:
    say("Plan", "bold")
    facts, chosen = table("", ""), table("", "", "")
    for row in overview(plan):
        facts.add_row(*row)
    for name, value, reason in choices(plan):
        chosen.add_row(name, Text(value, "bold"), Text(printable(reason), "dim"))
    for part in (facts, chosen):
        show(part)
        say("")
    _memory(plan)
    say("")
    for assumption in plan.assumptions:
        say(f"  Assumed: {assumption}", "dim")
    if plan.variations:
        say(f"  On other hardware the result differs through {'; '.join(plan.variations)}.", "dim")
    for notice in plan.data.notices if plan.data else ():
        say(f"  Data: {notice}", "yellow")
    for warning in plan.warnings:
        say(f"  Warning: {warning}", "yellow")


def show_alternatives(outcomes: list[tuple[str, Plan | Refusal]]) -> None:
    priced = any(isinstance(plan, Plan) and plan.cost is not None for _, plan in outcomes)
    numbers = ("needs", "has", "at least", "host RAM", "tokens/s", "time", *(["cost"] if priced else []))
    drawn = table("", "fits", "strategy", "precision", *numbers, right=numbers)
    for name, plan in outcomes:
        if isinstance(plan, Refusal):
            drawn.add_row(name, "no")
            continue
        rank = max(plan.ranks, key=lambda rank: rank.peak_bytes + rank.headroom_bytes - rank.capacity_bytes)
        need = rank.peak_bytes + rank.headroom_bytes
        fits = need <= rank.capacity_bytes and plan.host_peak_bytes <= (
            plan.host_capacity_bytes or plan.host_peak_bytes
        )
        sizes = map(size, (need, rank.capacity_bytes, plan.least_bytes or need, plan.host_peak_bytes))
        pace = [
            f"{plan.tokens_per_second:,.0f}" if plan.tokens_per_second else "?",
            units.duration(plan.total_seconds) if plan.total_seconds else "?",
            *(["?" if plan.cost is None else f"{plan.cost:,.2f}"] if priced else []),
        ]
        strategy = plan.strategy + (f", context {plan.context_size}" if plan.context_size > 1 else "")
        strategy += f", expert {plan.expert_size}" if plan.expert_size > 1 else ""
        strategy += f", offload {plan.offload}" if plan.offload != "none" else ""
        drawn.add_row(name, "yes" if fits else "no", strategy, plan.precision, *sizes, *pace)
    show(drawn)
    for name, refusal in outcomes:
        if isinstance(refusal, Refusal):
            say(f"\n{name}: {refusal.problem}")


def show_placement(folder: RunFolder) -> None:
    drawn = table(
        "rank",
        "host",
        "local rank",
        "device",
        "wrapper",
        "parameters",
        "of the model",
        right=("parameters", "of the model"),
    )
    for entry in json.loads(folder.placement_file.read_text(encoding="utf-8")):
        device = entry["device"] + (f" ({entry['device_name']})" if entry["device"] != "cpu" else "")
        share = f"{entry['parameter_bytes'] / entry['whole_parameter_bytes']:.0%}"
        drawn.add_row(
            str(entry["rank"]),
            entry["host"],
            str(entry["local_rank"]),
            device,
            entry["wrapper"],
            size(entry["parameter_bytes"]),
            share,
        )
    show(drawn)
