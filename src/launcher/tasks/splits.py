"""A task's two splits, as the loop and the planner take them."""

from launcher.data.corpus import eval_count
from launcher.data.step_sources.base import Selection, StepSource
from launcher.spec.schema import Spec
from launcher.tasks.protocol import Task


def make_step_source(task: Task, spec: Spec) -> StepSource:
    return task.step_source(Selection.of(task.examples("train"), task.sizes("train"), task.costs("train")), spec)


def evaluation_examples(task: Task, spec: Spec) -> Selection:
    """The first `eval.size` of them."""
    examples = () if spec.eval.size == 0 else task.examples("eval")
    count = eval_count(spec, len(examples), is_held_out=False)
    if not count:
        return Selection.of((), ())
    return Selection.of(examples, task.sizes("eval"), task.costs("eval")).take(slice(count))
