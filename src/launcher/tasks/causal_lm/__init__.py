"""The built-in kind of task: a causal language model from a hub or a folder, on the recipe's data.

`kind.py` is what the launcher calls. Before the run, `inputs.py` tokenises and `workload.py` tells the planner what a
pass takes. In it, `task.py` gives the loop its batches and `model.py` the losses. After it, `export.py` writes the
result.
"""

from typing import Any


def __getattr__(name: str) -> Any:
    """The task needs torch, and finding the kind must not wait for that."""
    if name != "CausalLM":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from launcher.tasks.causal_lm.task import CausalLM

    return CausalLM
