"""What a token cache records of its media, for the plan."""

from collections.abc import Callable, Sequence

from pydantic import BaseModel

from launcher.data.media.items import Media, Size
from launcher.spec.schema import Medium


class Load(BaseModel, frozen=True):
    """One sequence, as far as the towers go."""

    tokens: int = 1
    input_bytes: int = 0
    """Of the tensors that the processor makes of its media. A tower's memory and time go by that."""
    media: tuple[tuple[Medium, Size], ...] = ()

    @property
    def made_up(self) -> list[Media]:
        return [Media(kind, size) for kind, size in self.media]


class Survey(BaseModel, frozen=True):
    """Surveys add up."""

    counts: dict[Medium, int] = {}
    tokens: int = 0
    most_tokens: int = 0
    """Of one image or recording."""
    largest: Load = Load()
    densest: Load = Load()
    """The sequence with the most input for each of its tokens."""

    @classmethod
    def of(cls, tokens: int, media: Sequence[Media], input_bytes: Callable[[Media], int]) -> "Survey":
        """Of one sequence."""
        sizes, lengths = tuple((each.kind, each.size) for each in media), [each.end - each.start for each in media]
        load = Load(tokens=tokens, input_bytes=sum(map(input_bytes, media)), media=sizes)
        counts = {each.kind: sum(other.kind == each.kind for other in media) for each in media}
        return cls(counts=counts, tokens=sum(lengths), most_tokens=max(lengths), largest=load, densest=load)

    def __add__(self, other: "Survey") -> "Survey":
        return Survey(
            counts={kind: self.counts.get(kind, 0) + other.counts.get(kind, 0) for kind in self.counts | other.counts},
            tokens=self.tokens + other.tokens,
            most_tokens=max(self.most_tokens, other.most_tokens),
            largest=max(self.largest, other.largest, key=lambda each: each.input_bytes),
            densest=max(self.densest, other.densest, key=lambda each: each.input_bytes / each.tokens),
        )
