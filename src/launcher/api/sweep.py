"""The runs of a sweep. Every plan is checked before any run starts."""

from collections.abc import Callable
from pathlib import Path

from launcher.api.display import Display
from launcher.errors import Refusal
from launcher.plan.schema import Plan
from launcher.run.create import check_disk, check_unused, fresh_path
from launcher.spec.compose import compose, label
from launcher.spec.schema import Spec
from launcher.spec.sweep import expand


def sweep_plans(
    arguments: list[str], make_plan: Callable[[Spec], Plan], display: Display
) -> tuple[Path, list[tuple[str, Plan]]]:
    """The sweep's folder, and each run's name and plan. The runs go in numbered folders inside it."""
    runs = [(name or "the only run", compose(overrides)) for name, overrides in expand(arguments)]
    if len({spec.output_dir for _, spec in runs}) > 1:
        raise Refusal("output_dir cannot be swept.", "Give one: each run gets a numbered folder inside it.")
    first = runs[0][1]
    root = Path(first.output_dir) if first.output_dir else fresh_path(first, f"sweep-{label(expand(arguments)[0][1])}")
    check_unused(root)
    plans = []
    for index, (name, spec) in enumerate(runs):
        try:
            copy = spec.checkpoint.copy_to and f"{spec.checkpoint.copy_to.rstrip('/')}/{index}"
            plan = make_plan(spec.replace({"output_dir": str(root / str(index)), "checkpoint.copy_to": copy}))
        except Refusal as refusal:
            raise Refusal(
                f"with {name}, {refusal.problem}", *refusal.details, "No run of the sweep was started."
            ) from None
        display.say(f"{index}: {name}: {plan.strategy}, {plan.precision}, fits")
        plans.append((name, plan))
    check_disk(plans[0][1].model_copy(update={"disk_bytes": sum(plan.disk_bytes for _, plan in plans)}), root)
    return root, plans
