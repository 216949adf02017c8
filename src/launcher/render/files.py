"""Every file that a plan generates, but for its scheduler's."""

import json
from dataclasses import dataclass
from pathlib import Path

from launcher.plan.schema import Plan
from launcher.render.accelerate import accelerate_yaml
from launcher.render.deepspeed import ds_config
from launcher.render.scripts import Workers, torchrun_script
from launcher.spec.dump import recipe_text

GENERATED = ("recipe.yaml", "accelerate.yaml", "ds_config.json", "torchrun.sh", "plan.json")


@dataclass(frozen=True)
class Installation:
    """What the generated scripts need to know of the environment that will run them."""

    python: str
    torchrun_can_delay_shutdown: bool


def generated_files(plan: Plan, folder: Path, installation: Installation) -> dict[str, str]:
    """`plan.json` comes last: a folder that has it is complete."""
    files = {
        "recipe.yaml": recipe_text(plan.spec),
        "torchrun.sh": torchrun_script(
            Workers.of(plan), plan, installation.python, installation.torchrun_can_delay_shutdown
        ),
    }
    if len(set(plan.ranks_per_node)) == 1:  # accelerate knows only equal nodes
        files["accelerate.yaml"] = accelerate_yaml(plan, folder)
    if plan.zero_stage:
        files["ds_config.json"] = json.dumps(ds_config(plan), indent=2) + "\n"
    return files | {"plan.json": plan.model_dump_json(indent=2) + "\n"}
