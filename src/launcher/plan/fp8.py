"""Where FP8 can be used, and what it would gain."""

from launcher.errors import Refusal
from launcher.hardware.inventory import Inventory
from launcher.plan.fit import Fit, Fitter
from launcher.plan.workload import Workload
from launcher.spec.schema import Precision, Spec

FIRST_CAPABILITY = (8, 9)
_WORTH_TELLING = 1.05


def obstacle(spec: Spec, inventory: Inventory, precision: Precision, workload: Workload) -> str | None:
    if old := next((card for card in inventory.cards if card.capability < FIRST_CAPABILITY), None):
        return f"the {old.name} has no FP8"
    reasons = {
        "fp16's loss scale does not go with it": precision == "fp16",
        "lora_int8 has products of its own": spec.method == "lora_int8",
        "the trainer would no longer agree with the sampler": spec.chosen_objective.sampling,
        "no linear layer of the model's blocks has sizes that 16 divides": not workload.has_fp8_layers,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def check(spec: Spec, inventory: Inventory, precision: Precision, workload: Workload) -> None:
    if spec.speed.fp8 and (reason := obstacle(spec, inventory, precision, workload)):
        raise Refusal(f"speed.fp8=true cannot be done: {reason}.", "Use speed.fp8=false.")


def gain(spec: Spec, inventory: Inventory, fit: Fit, in_fp8: Workload) -> dict[str, str]:
    """The plan's reason for a run that could use it and does not, if it would be faster with the same layout."""
    plain, faster = (
        Fitter(spec, inventory, each, fit.layout, fit.savings.tiled).step(fit.tokens, fit.savings).seconds()
        for each in (fit.memory.workload, in_fp8)
    )
    told = f"speed.fp8=true would be about {plain / faster:.1f} times as fast, and changes the result"
    return {"fp8": told} if plain / faster >= _WORTH_TELLING else {}
