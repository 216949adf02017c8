"""Running the model's own processor: on files for a micro-batch's tensors, and on made-up ones for their tokens.

A chat template writes one placeholder for an image, and the processor puts a run of tokens in its place. That run
depends only on the image's size.
"""

import math
import threading
from collections import OrderedDict
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from launcher.compat.transformers import foretold_image_tokens
from launcher.data.media import audio, images
from launcher.data.media.files import content_of
from launcher.data.media.items import NOUNS, Media, Size, Unreadable
from launcher.errors import Refusal, RunError, first_line
from launcher.models.processor import load_processor
from launcher.spec.schema import Medium, Spec

_REMEMBERED = 4096
_MAY_BE_CUT = 10  # seconds
_SMALL_IMAGES = ((64, 64), (32, 512))  # a processor that tiles gives the fewest tokens for a strip


class Span(NamedTuple):
    """The tokens of one image or recording, from its first special token to its last."""

    ids: NDArray[np.int32]
    types: dict[str, NDArray[np.int64]]
    """The model's inputs that have a value for each token, such as `token_type_ids`. For text they are 0."""
    before: str
    after: str
    """Text around them, which may join the text beside it into one token."""
    input_bytes: int = 0
    """Of its tensors, where it was processed alone."""


class Processed(NamedTuple):
    """Several images and recordings, as one forward pass takes them."""

    spans: list[Span]
    inputs: dict[str, Any]


def sampling_rate(processor: Any) -> int:
    """Samples of audio in a second."""
    audio_part = getattr(processor, "feature_extractor", None) or processor.audio_processor
    return int(audio_part.sampling_rate)


class Processing:
    """The processor of a recipe whose `model.media` names a medium. Any thread may call it."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self.kinds = spec, spec.model.media
        self.processor, _ = load_processor(spec)
        self.tokenizer = self.processor.tokenizer
        self.placeholders: dict[Medium, str] = {}
        for kind in self.kinds:
            if not (token := getattr(self.processor, f"{kind}_token", None)):
                raise Refusal(f"the processor of {spec.model.name} has no token that stands for {kind} in a text.")
            self.placeholders[kind] = str(token)
        self._added = np.array(list(self.tokenizer.get_added_vocab().values()))
        self._spans, self._lock = OrderedDict[Any, Span](), threading.Lock()

    @property
    def rate(self) -> int:
        return sampling_rate(self.processor)

    def measure(self, kind: Medium, content: bytes) -> Size:
        if kind == "audio":
            return audio.measure(content, self.rate)
        return images.within(images.measure(content), self.spec.data.max_image_pixels)

    def decode(self, media: Media) -> Any:
        if media.place is None:
            return audio.made_up(media.size) if media.kind == "audio" else images.made_up(media.size)
        try:
            if media.kind == "audio":
                return audio.decode(content_of(media), media.size, self.rate)
            return images.decode(content_of(media), media.size)
        except Unreadable as error:
            raise RunError(f"the {NOUNS[media.kind]} {media.place.file} {error.args[0]}.") from None

    def run(self, media: Sequence[Media]) -> Processed:
        return self._process([each.kind for each in media], [self.decode(each) for each in media])

    def _process(self, kinds: Sequence[Medium], decoded: Sequence[Any]) -> Processed:
        """In one call, so that the processor pads and joins the tensors as its model needs."""
        given = {kind: [each for own, each in zip(kinds, decoded, strict=True) if own == kind] for kind in kinds}
        options = {"images": given["image"]} if "image" in given else {}
        options |= {"audio": given["audio"], "sampling_rate": self.rate} if "audio" in given else {}  # type: ignore[dict-item]
        texts = [self.placeholders[kind] + self.tokenizer.eos_token for kind in kinds]
        # Some processors take several images only in one text, and others only one recording in each.
        text = {"text": ["".join(texts)]} if "image" in given else {"text": texts, "text_kwargs": {"padding": True}}
        inputs = dict(self.processor(**text, **options, add_special_tokens=False, return_tensors="pt"))
        is_real = inputs.pop("attention_mask").bool()
        ids = inputs.pop("input_ids")[is_real].numpy()
        types = {name: inputs.pop(name)[is_real].numpy() for name in list(inputs) if name.endswith("token_type_ids")}
        ends = np.flatnonzero(ids == self.tokenizer.eos_token_id).tolist()
        spans = []
        for start, end in zip([0, *(each + 1 for each in ends)], ends, strict=False):
            special = start + np.flatnonzero(np.isin(ids[start:end], self._added))
            own = slice(special[0], special[-1] + 1)
            before, after = (self.tokenizer.decode(each) for each in (ids[start : own.start], ids[own.stop : end]))
            spans.append(
                Span(ids[own].astype(np.int32), {name: each[own] for name, each in types.items()}, before, after)
            )
        return Processed(spans, inputs)

    def _likeness(self, kind: Medium, size: Size) -> Any:
        """Sizes that are near each other, and for which the processor foretells the same counts, share a span."""
        foretold = foretold_image_tokens(self.processor, size) if kind == "image" else None
        return (foretold, *(round(2 * math.log2(side)) for side in size)) if foretold else (kind, size)

    def span(self, kind: Medium, size: Size) -> Span:
        try:
            with self._lock:
                if (key := self._likeness(kind, size)) in self._spans:
                    return self._spans[key]
            (span,), inputs = self.run([Media(kind, size)])
        except Exception as error:  # each processor refuses in its own way
            raise Unreadable(f"is not one that the model's processor takes: {first_line(error).rstrip('.')}") from None
        if kind == "audio" and size[0] > _MAY_BE_CUT * self.rate:
            self._check_is_heard_whole(size, inputs)
        span = span._replace(input_bytes=sum(getattr(each, "nbytes", 0) for each in inputs.values()))
        with self._lock:
            self._spans[key] = span
            if len(self._spans) > _REMEMBERED:
                self._spans.popitem(last=False)
        return span

    def _check_is_heard_whole(self, size: Size, inputs: dict[str, Any]) -> None:
        """Some processors cut a recording at 30 seconds, and say nothing."""
        other_end = audio.made_up(size)
        other_end[-self.rate // 10 :] = 0
        changed = self._process(["audio"], [other_end]).inputs
        if all(np.array_equal(each, changed[name]) for name, each in inputs.items()):
            problem = f"has {size[0] / self.rate:.1f} seconds, and the model's processor would cut its end off"
            raise Unreadable(problem, "Split it into shorter ones.")

    @cached_property
    def smallest(self) -> dict[Medium, Media]:
        """A made-up one of each kind, with few tokens."""
        found = {}
        for kind in self.kinds:
            sizes = [(self.rate // 2,)] if kind == "audio" else _SMALL_IMAGES
            try:
                found[kind] = Media(kind, min(sizes, key=lambda size: len(self.span(kind, size).ids)))
            except Unreadable as error:
                raise Refusal(f"{self.spec.model.name} cannot be trained on {kind}: a {NOUNS[kind]} {error}.") from None
        return found

    @cached_property
    def token_names(self) -> set[str]:
        """The tokens that the model fills with an image or a recording. No text may spell them."""
        ids = {int(token) for each in self.smallest.values() for token in self.span(each.kind, each.size).ids}
        special = self.tokenizer.convert_ids_to_tokens(sorted(ids.intersection(self._added.tolist())))
        return {*special, *self.placeholders.values()}

    @cached_property
    def adds_bos(self) -> bool:
        """Whether it starts a text with BOS where the template has not."""
        ids = self.processor(text=["a"], return_tensors="pt")["input_ids"][0]
        return bool(ids[0] == self.tokenizer.bos_token_id) if self.tokenizer.bos_token else False
