"""`speed.fp8`"""

from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch import Tensor, nn

from launcher.kernels import fp8
from launcher.models.forward import wrap_forward
from launcher.models.quantize import QuantizedExperts, QuantizedLinear
from launcher.models.towers import outside_towers
from launcher.transforms.base import Transform


def fp8_layers(block: nn.Module) -> Iterator[Any]:
    """Not adapters, which are too thin to gain, nor a router, whose rounding would send tokens elsewhere."""
    of_experts = {each for module in block.modules() if isinstance(module, QuantizedExperts) for each in module}
    for name, layer in block.named_modules():
        is_router = "router" in name or "gate" in name.split(".")
        if not (type(layer) is nn.Linear or isinstance(layer, QuantizedLinear)) or layer in of_experts:
            continue
        if (
            "lora_" not in name
            and not is_router
            and not (layer.in_features % fp8.MULTIPLE or layer.out_features % fp8.MULTIPLE)
        ):
            yield layer


class Fp8(Transform):
    """Only in training's passes, a reference's too. Evaluations and the proof see the model as it will be served."""

    reached: Collection[nn.Module] = ()

    def apply(self, model: nn.Module) -> None:
        self.model, self.reached = model, set(outside_towers(model)) if self.settings.fp8 else set()

    def convert(self, block: nn.Module) -> None:
        for layer in fp8_layers(block) if block in self.reached else ():
            wrap_forward(layer, self._forward, layer)
            layer.input_gradient = fp8.input_gradient  # for the LoRA fusion, which has a backward pass of its own

    def _forward(self, layer: Any, plain: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return fp8.linear(layer, x) if self.model.training else plain(x)
