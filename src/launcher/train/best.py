"""Which step has the lowest evaluation loss, and when `eval.patience` has run out. The state is in `Counters`."""

import math

from launcher.run.checkpoints import Counters
from launcher.units import counted


def note_evaluation(counters: Counters, loss: float, patience: int | None) -> str | None:
    """Returns why the run is to end, if it is. A loss counts as a gain only if the untuned model's is higher too."""
    best, untuned = (
        math.inf if each is None else each for each in (counters.best_eval_loss, counters.eval_loss_before)
    )
    counters.stale_evaluations = 0 if loss < min(best, untuned) else counters.stale_evaluations + 1
    if loss < best:
        counters.best_step, counters.best_eval_loss = counters.step, loss
    if counters.stale_evaluations < (patience or math.inf):
        return None
    stale, counters.stale_evaluations = counters.stale_evaluations, 0  # a run that is extended starts afresh
    lowest = "the untuned model" if untuned <= min(best, loss) else f"step {counters.best_step}"
    return f"{counted(stale, 'evaluation')} brought no lower loss than {lowest}'s."


def start_again(counters: Counters, losses: dict[int, float]) -> None:
    """From the losses of the steps that are still at hand, when earlier ones can no longer be compared or chosen."""
    step = min(losses, key=losses.__getitem__)
    if step != counters.best_step:
        counters.stale_evaluations = 0
    counters.best_step, counters.best_eval_loss = step, losses[step]
