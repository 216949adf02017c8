"""The plan and the placement, drawn."""

import json
from itertools import groupby

from rich.text import Text

from launcher import units
from launcher.cli.screen import say, show, table
from launcher.plan.schema import Plan, RankPlan
from launcher.run.folder import RunFolder
from launcher.units import counted, size

_BAR = 24
_COLOURS = {
    "weights": "blue",
    "gradients": "cyan",
    "optimizer": "magenta",
    "activations": "green",
    "logits": "yellow",
    "buffers": "red",
}


def choices(plan: Plan) -> list[tuple[str, str, str]]:
    """Each choice with its value and reason."""
    tokens = sorted({rank.micro_batch_tokens for rank in plan.ranks})
    values = {
        "strategy": plan.strategy + (f", groups of {plan.shard_size}" if plan.strategy == "hsdp" else ""),
        "precision": plan.precision,
        "offload": plan.offload,
        "activation_checkpointing": f"{plan.checkpointed_blocks} of {plan.model.blocks} blocks"
        if plan.checkpointed_blocks
        else "off",
        "micro_batch_tokens": f"{tokens[0]:,}" + f" to {tokens[-1]:,}" * (len(tokens) > 1),
        "packing": "on" if plan.packing else "off",
        "chunked_loss": "on" if plan.chunked_loss else "off",
    }
    return [(name, value, plan.reasons[name]) for name, value in values.items() if name in plan.reasons]


def overview(plan: Plan) -> list[tuple[str, str]]:
    spec, model, data, train = plan.spec, plan.model, plan.data, plan.spec.train
    method = spec.method + (f", r={spec.lora.r}" + ", DoRA" * spec.lora.dora) * (spec.method != "full")
    method += f", with {', '.join(spec.lora.also_train)}" if spec.lora.also_train and spec.method != "full" else ""
    rows = [
        (
            "model",
            f"{model.name}: {units.parameters(model.parameters)} parameters, {units.parameters(model.trainable)} trained ({method})",
        )
    ]
    if spec.needs_reference:
        objective = f"DPO, beta {spec.dpo.beta:g}" if spec.objective == "dpo" else f"KL penalty, beta {spec.kl.beta:g}"
        rows.append(("objective", f"{objective}, against {spec.reference or 'the starting weights'}"))
    if data:
        rows.append(
            (
                "data",
                f"{counted(data.examples, 'example')}, {counted(data.tokens, 'token')}; {data.eval_examples:,} to evaluate on",
            )
        )
        rows += [("", note) for note in data.notes]
    steps = data.steps if data else train.steps
    batch = (
        counted(train.global_batch_size, "example")
        if train.global_batch_size
        else f"about {train.global_batch_tokens:,} tokens"
    )
    length = counted(steps, "step") if steps else f"{train.epochs:g} epoch{'s' * (train.epochs != 1)}"
    rows.append(("training", f"{length}, {batch} a step, {train.optimizer}, lr {train.lr:g}, {train.schedule}"))
    devices = counted(plan.world_size, "GPU" if plan.device_type == "cuda" else "CPU process")
    rows.append(("hardware", devices + f" on {plan.nodes} nodes" * (plan.nodes > 1)))
    return rows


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
        numbers = str(first.rank) + f"-{group[-1].rank}" * (len(group) > 1)
        device = f"GPU {first.gpu_index}: {first.device}" if first.gpu_index and len(group) == 1 else first.device
        need = first.peak_bytes + first.headroom_bytes
        drawn.add_row(numbers, device, f"{first.share:.1%}", _bar(first), size(need), size(first.capacity_bytes))
    show(drawn)
    tightest = max(plan.ranks, key=lambda rank: rank.peak_bytes + rank.headroom_bytes - rank.capacity_bytes)
    legend = Text()
    for name, value in tightest.parts.items():
        legend.append(f"{name} {size(value)}, " * bool(value), _COLOURS[name])
    limit = f" of {size(plan.host_capacity_bytes)}" if plan.host_capacity_bytes else ""
    totals = table("", "")
    totals.add_row(f"rank {tightest.rank}", legend.append(f"headroom {size(tightest.headroom_bytes)}"))
    totals.add_row("host RAM", f"{size(plan.host_peak_bytes)}{limit} on a node")
    totals.add_row("disk", f"{size(plan.disk_bytes)} for checkpoints and the result")
    show(totals)


def show_plan(plan: Plan) -> None:
    say("Plan", "bold")
    facts, chosen = table("", ""), table("", "", "")
    for row in overview(plan):
        facts.add_row(*row)
    for name, value, reason in choices(plan):
        chosen.add_row(name, Text(value, "bold"), Text(reason, "dim"))
    for part in (facts, chosen):
        show(part)
        say("")
    _memory(plan)
    say("")
    for assumption in plan.assumptions:
        say(f"  Assumed: {assumption}", "dim")
    if plan.variations:
        say(f"  On other hardware the result differs through {'; '.join(plan.variations)}.", "dim")
    for warning in plan.warnings:
        say(f"  Warning: {warning}", "yellow")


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
        device = entry["device"] + f" ({entry['device_name']})" * (entry["device"] != "cpu")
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
