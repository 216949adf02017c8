"""A plan as rows of text, for the terminal and the report."""

from launcher import units
from launcher.plan.schema import Plan
from launcher.units import counted


def choices(plan: Plan) -> list[tuple[str, str, str]]:
    """Each choice with its value and reason."""
    tokens = sorted({rank.micro_batch_tokens for rank in plan.ranks})
    values = {
        "strategy": plan.strategy + (f", groups of {plan.shard_size}" if plan.mesh.is_hybrid else ""),
        "context": f"{plan.context_size} devices share each sequence",
        "expert": f"{plan.expert_size} devices share each layer's experts",
        "precision": plan.precision,
        "fp8": "on" if plan.spec.speed.fp8 else "off",
        "offload": plan.offload,
        "activation_checkpointing": f"{plan.checkpointed_blocks} of {plan.model.blocks} blocks"
        if plan.checkpointed_blocks
        else "off",
        "activation_offload": f"{plan.offloaded_blocks} of {plan.model.blocks} blocks",
        "tiled_mlp": "on",
        "micro_batch_tokens": f"{tokens[0]:,}" + (f" to {tokens[-1]:,}" if len(tokens) > 1 else ""),
        "fused": ", ".join(plan.fused),
        "packing": "on" if plan.packing else "off",
        "chunked_loss": "on" if plan.chunked_loss else "off",
    }
    if sampling := plan.sampling:
        values["engine"], values["shared_prompts"] = sampling.engine, "on" if sampling.shares_prompts else "off"
        values["cache"] = f"{units.size(sampling.cache_bytes)}, for {counted(sampling.at_once, 'rollout')} at once"
    if plan.model.teacher_bytes:
        held = plan.spec.get("distill.teacher_precision").replace("auto", plan.precision.removesuffix("_pure"))
        placed = f"sharded over {plan.shard_size}" if plan.shard_size > 1 else "whole on each device"
        placed = "in host RAM" if plan.offload == "all" else placed
        values["teacher"] = f"{units.size(plan.model.teacher_bytes)} in {held}, {placed}"
    return [(name, value, plan.reasons[name]) for name, value in values.items() if name in plan.reasons]


def time_range(plan: Plan, seconds: float) -> str:
    """With the cost, where there is a price."""
    ends = seconds / plan.time_factor, seconds * plan.time_factor
    told = f"about {units.duration(seconds)} ({' to '.join(map(units.duration, ends))})"
    cost, low, high = map(plan.cost_of, (seconds, *ends))
    return told if cost is None else f"{told}, costing {cost:,.2f} ({low:,.2f} to {high:,.2f})"


def predictions(plan: Plan) -> list[tuple[str, str]]:
    if not (plan.tokens_per_second and plan.step_seconds):
        return []
    unknown = "unknown until the data is read. To predict it, set train.steps or data.limit"
    sampling = f", {plan.sampling.seconds:,.2f} s of it sampling" if plan.sampling and plan.sampling.seconds else ""
    return [
        ("speed", f"about {plan.tokens_per_second:,.0f} tokens/s, {plan.step_seconds:,.2f} s a step{sampling}"),
        ("time", time_range(plan, plan.total_seconds) if plan.total_seconds else unknown),
    ]


def overview(plan: Plan) -> list[tuple[str, str]]:
    spec, model, data, train = plan.spec, plan.model, plan.data, plan.spec.train
    adapters = f"r={spec.lora.r}, DoRA" if spec.lora.dora else f"r={spec.lora.r}"
    adapters += ", rsLoRA" if spec.lora.rslora else ""
    method = "full" if spec.method == "full" else f"{spec.method}, {adapters}"
    method += f", with {', '.join(spec.lora.also_train)}" if spec.lora.also_train and spec.method != "full" else ""
    method += f", only {', '.join(spec.model.train_only)}" if spec.model.train_only else ""
    rows = [
        (
            "model",
            f"{model.name}: {units.parameters(model.parameters)} parameters, "
            f"{units.parameters(model.trainable)} trained ({method})",
        )
    ]
    if objective := spec.chosen_objective.describe():
        against = f", against {spec.frozen_model or 'the starting weights'}" if spec.needs_reference else ""
        rows.append(("objective", objective + against))
    if data:
        rows.append(("data", f"{data.describe_size()}; {data.eval_examples:,} to evaluate on"))
        rows += [("", note) for note in (*data.notes, data.describe_classes()) if note]
        rows += [("" if at else "mix", line) for at, line in enumerate(data.mix)]
    steps = data.steps if data else train.steps
    batch = (
        counted(train.global_batch_size, "prompt" if spec.chosen_objective.is_judged_by_reward else "example")
        if train.global_batch_size
        else f"about {train.global_batch_tokens:,} tokens"
    )
    length = counted(steps, "step") if steps else f"{train.epochs:g} {'epoch' if train.epochs == 1 else 'epochs'}"
    rows.append(("training", f"{length}, {batch} a step, {train.optimizer}, lr {train.lr:g}, {train.schedule}"))
    devices = counted(plan.world_size, "GPU" if plan.device_type == "cuda" else "CPU process")
    rows.append(("hardware", devices + (f" on {plan.nodes} nodes" if plan.nodes > 1 else "")))
    return rows
