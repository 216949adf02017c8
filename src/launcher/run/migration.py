"""Reading the plans of earlier releases. A run goes on as it began, where a default has changed since."""

from typing import Any


def migrated(plan: dict[str, Any]) -> dict[str, Any]:
    """A key that a stored plan lacks came after its release, and gets the value that does what that release did."""
    spec = plan["spec"]
    spec["lora"].setdefault("experts", "stock")
    spec["train"].setdefault("exact_embedding_state", False)
    if "keep_apart" not in spec["eval"]:
        spec["eval"]["keep_apart"] = False
        if classes := (plan.get("data") or {}).get("classes"):  # each spelling of a label was a class
            spec["classify"] = {"labels": classes}
    return plan
