"""One device."""

from launcher.mesh import SINGLE
from launcher.train.strategies.native import Native


class Single(Native):
    """No wrapper at all."""

    def wrap(self) -> None:
        self.module = self.root
        self.start_optimizer()

    def measured_name(self) -> str:
        return SINGLE.name if self.module is self.root and self.group.size == 1 else "unsynchronised copies"
