"""One device."""

from launcher.train.strategies.native import Native


class Single(Native):
    def wrap(self) -> None:
        self.module = self.objective
        self.start_optimizer()

    def measured_name(self) -> str:
        return "single" if self.module is self.objective and self.group.size == 1 else "unsynchronised copies"
