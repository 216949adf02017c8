"""The data's part of `plan.json`."""

from pydantic import BaseModel

from launcher.data.media.survey import Survey
from launcher.spec.schema import Medium
from launcher.units import counted, listed


class DataFacts(BaseModel, frozen=True):
    """The counts that the planner needs, and the notes that the user is shown."""

    train_caches: tuple[str, ...] = ()
    eval_cache: str | None = None
    examples: int
    eval_examples: int
    tokens: int
    targets: int = 0
    """The tokens that carry loss, where that is known."""
    longest: int
    steps: int
    vocabulary: int = 0
    has_dialogues: bool = False
    media: tuple[Medium, ...] = ()
    """Those of `model.media`, and any others that the rows have."""
    media_survey: Survey = Survey()
    classes: tuple[str, ...] = ()
    """In the order of the head's outputs."""
    class_counts: tuple[int, ...] = ()
    """The training examples of each."""
    notes: tuple[str, ...] = ()
    """One for each cache."""
    notices: tuple[str, ...] = ()
    """What did not reach the tokens as it stands in the files."""

    def describe_classes(self) -> str:
        shown = (f"{name} ({count:,})" for name, count in zip(self.classes, self.class_counts, strict=False))
        return f"{counted(len(self.classes), 'class')}: {listed(shown, most=20)}" if self.class_counts else ""
