"""The default step source."""

from functools import cached_property

from launcher.data.order import Mixture, Order
from launcher.data.step_sources.base import Selection, StepSource
from launcher.spec.schema import Spec


class Indexed(StepSource):
    """Epochs over a fixed set of examples. A step follows from the seed and its number, so there is no state."""

    def __init__(self, examples: Selection, spec: Spec, mixture: Mixture) -> None:
        super().__init__(examples, spec, mixture)
        self.order = Order(examples.sizes, spec.train, mixture)

    @cached_property
    def total_steps(self) -> int:
        return self.order.total_steps

    @property
    def steps_per_epoch(self) -> int:
        return self.order.steps_per_epoch

    def step(self, number: int) -> Selection:
        return self.examples.take(self.order.step(number))

    def upcoming(self, number: int) -> Selection | None:
        is_unchanged = type(self).step is Indexed.step  # a subclass may make other examples of these
        return self.step(number) if is_unchanged and number <= self.total_steps else None
