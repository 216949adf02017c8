"""The worker's and the planner's side of the process that runs the user's code."""

import re
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from launcher.child.client import Child, ChildFailed
from launcher.errors import Refusal
from launcher.objectives.grpo import MATCHING_REWARDS
from launcher.rewards.calling import Fault
from launcher.spec.schema import Spec

_LOADING_SECONDS = 600  # a reward's file may import torch, from a slow disk
_GRACE_SECONDS = 2  # so that an `async` call's own time limit comes first, which knows the row


def is_model(entry: str) -> bool:
    return entry not in MATCHING_REWARDS and (":" not in entry or Path(entry).is_dir())


def reward_names(spec: Spec) -> dict[str, str]:
    """Each entry of `rl.reward`, in order, by the name that it is logged under."""
    named: dict[str, str] = {}
    for number, entry in enumerate(spec.get("rl.reward"), 1):
        own = Path(entry.removesuffix("/model")).name if is_model(entry) else entry.rpartition(":")[2]
        own = re.sub(r"\W+", "_", own)
        named[f"{own}_{number}" if own in (*named, "environment") else own] = entry
    return named


class UserCode:
    """`call` runs a method of `Host`, and raises a `Refusal` that names the user's function and the row."""

    def __init__(self, spec: Spec, heartbeat: Callable[[], None] = lambda: None) -> None:
        self.heartbeat, self.seconds = heartbeat, spec.get("rl.timeout_seconds") + _GRACE_SECONDS
        self.child = Child(Path(__file__).with_name("host.py"), "Host")
        functions = {name: entry for name, entry in reward_names(spec).items() if not is_model(entry)}
        names = functions | dict.fromkeys(reward_names(spec).keys() - functions.keys(), "")
        self.call("load", names, spec.get("rl").model_dump(), seconds=_LOADING_SECONDS)

    def call(self, method: str, *arguments: Any, seconds: float | None = None) -> Any:
        try:
            return self.child.call(method, *arguments, seconds=seconds or self.seconds, heartbeat=self.heartbeat)
        except ChildFailed as failure:
            self.close()
            if failure.error and failure.error[0] == Fault.__name__:
                raise Refusal(failure.error[1]) from failure
            is_slow = failure.happened.startswith("gave no answer")
            raise Refusal(
                f"{failure}.", "If it is only slow, raise rl.timeout_seconds." if is_slow else ""
            ) from failure

    def close(self) -> None:
        self.child.close()


def tool_schemas(spec: Spec) -> list[dict[str, Any]]:
    """Of `rl.tools` and the environment's methods, as chat templates take them."""
    if not (spec.get("rl.tools") or spec.get("rl.environment")):
        return []
    with closing(UserCode(spec)) as code:
        return list(code.call("tool_schemas", seconds=_LOADING_SECONDS))
