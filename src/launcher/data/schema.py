"""The data's part of `plan.json`."""

from pydantic import BaseModel

from launcher.data.media.survey import Survey
from launcher.spec.schema import Medium
from launcher.units import counted, listed, size


class Streamed(BaseModel, frozen=True):
    """A source that is read as the run goes."""

    fingerprint: str
    files: int
    size: int
    """Their bytes."""
    commit: str | None = None
    """Of a hub's data set."""


class DataFacts(BaseModel, frozen=True):
    """The counts that the planner needs, and the notes that the user is shown."""

    train_caches: tuple[str, ...] = ()
    eval_cache: str | None = None
    streams: tuple[Streamed, ...] = ()
    """One for each source, if the data is streamed. The caches and the counts are then of their first rows."""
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
    problem: str = "single_label"
    class_counts: tuple[int, ...] = ()
    """The training examples of each."""
    notes: tuple[str, ...] = ()
    """One for each cache."""
    mix: tuple[str, ...] = ()
    """What each of several sources gives."""
    notices: tuple[str, ...] = ()
    """What did not reach the tokens as it stands in the files."""

    def describe_size(self) -> str:
        if not self.streams:
            return f"{counted(self.examples, 'example')}, {counted(self.tokens, 'token')}"
        files, stored = (sum(getattr(each, name) for each in self.streams) for name in ("files", "size"))
        return f"streamed from {size(stored)} in {counted(files, 'file')}"

    def describe_classes(self) -> str:
        shown = (f"{name} ({count:,})" for name, count in zip(self.classes, self.class_counts, strict=False))
        return f"{counted(len(self.classes), 'class')}: {listed(shown, most=20)}" if self.class_counts else ""
