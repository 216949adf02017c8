"""The model of a user's own task at a checkpoint. One process writes it, whatever the strategy was."""

from pathlib import Path

import torch
from safetensors.torch import load_model, save_model
from torch import Tensor, nn

from launcher.errors import Refusal, first_line
from launcher.models.adapters import lora_layers
from launcher.models.with_loss import ModelWithLoss
from launcher.results.card import UNPROVED, Loading
from launcher.results.merging import fill_from, merge_adapters, not_handed_over
from launcher.results.weights import tied_names
from launcher.spec.schema import Spec
from launcher.tasks.custom.loading import build_own_model, empty_own_model, load_task
from launcher.tasks.protocol import Task
from launcher.tasks.seeds import seed_everything

_CODE = 'from safetensors.torch import load_model\n\nload_model(model := task.build_model(), "model.safetensors")'
_EXAMPLES, _TOLERANCE = 2, 1e-3


def check_result(spec: Spec) -> None:
    """A task's result has its adapters merged, which would change every layer that shares the weight."""
    if spec.method == "full":
        return
    model, _ = empty_own_model(load_task(spec), spec)
    names = {model.get_parameter(name): tied for name, tied in tied_names(model).items()}
    for layer in lora_layers(model):
        tied = names.get(getattr(layer.get_base_layer(), "weight", None), [])  # type: ignore[arg-type]
        if len({model.get_submodule(name.rpartition(".")[0]) for name in tied}) > 1:
            first, second = (name.removesuffix(".weight").removesuffix(".base_layer") for name in tied[:2])
            raise Refusal(
                f"{first} and {second} share their weight, so an adapter on one could not be merged into the result.",
                "Leave that layer out of lora.targets, or train it in full with lora.also_train.",
            )


def _loss(task: Task, model: nn.Module, seed: int) -> float:
    """On the smallest examples. The seed makes a loss that draws random numbers comparable."""
    seed_everything(seed)
    root = ModelWithLoss(task.loss, model.float(), torch.device("cpu"), torch.float32).eval()
    with torch.no_grad():
        return float(root(task.collate([task.filler()] * _EXAMPLES))["loss"])


def _merge(task: Task, model: nn.Module, seed: int) -> float | None:
    """Returns the loss from before, if the task can be run on a CPU."""
    try:
        before = _loss(task, model, seed)
    except Exception:  # the task's own code, which need only run on its devices
        before = None
    merge_adapters(model)
    return before


def export(spec: Spec, precision: str, checkpoint: Path, target: Path, proof: bool) -> Loading:
    """A state dict that the task's own `build_model()` takes, with any adapters merged."""
    seed_everything(spec.train.seed)
    model = build_own_model(task := load_task(spec), spec)
    fill_from(checkpoint, model, spec.method, precision)
    wanted = _merge(task, model, spec.train.seed) if spec.method != "full" else None
    save_model(model, str(target / "model.safetensors"), metadata={"format": "pt"})
    if not proof:
        return Loading(_CODE, UNPROVED)

    loaded = task.build_model().float()
    try:
        load_model(loaded, target / "model.safetensors")
    except RuntimeError as error:
        raise not_handed_over(f"it fails: {first_line(error)}") from None
    found = loaded.state_dict()
    for name, value in model.state_dict().items():
        if isinstance(value, Tensor) and not torch.equal(found[name], value.to(found[name].dtype)):
            raise not_handed_over(f"{name} is not as it was trained")
    if wanted is None:
        return Loading(_CODE, "Loaded as its card says, it has every tensor as it was written.")
    if not abs((loss := _loss(task, loaded, spec.train.seed)) - wanted) <= _TOLERANCE * max(1, abs(wanted)):
        raise not_handed_over(f"its loss is {loss:.4g}, and {wanted:.4g} before the adapters were merged")
    return Loading(_CODE, "Loaded as its card says, it has the loss that it had before the adapters were merged.")
