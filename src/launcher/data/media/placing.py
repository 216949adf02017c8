"""Putting each image's or recording's tokens where the chat template wrote its placeholder."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from launcher.data.chat.layout import RenderedDialogue
from launcher.data.chat.special_tokens import MARK, any_of
from launcher.data.chat.template import OTHER_TEMPLATE
from launcher.data.chat.tokenise import Turn
from launcher.data.examples import Tokens
from launcher.data.media.items import Media
from launcher.data.media.processing import Processing, Span
from launcher.data.too_long import Uncut
from launcher.errors import Refusal

Found = Sequence[tuple[Media, Span]]
"""A dialogue's media, in the order of its messages."""


class Placer:
    """Call `with_surroundings` on a dialogue's text, tokenise that, and call `with_spans` on each sequence."""

    def __init__(self, processing: Processing) -> None:
        placeholders, tokenizer = processing.placeholders, processing.tokenizer
        self.kinds = {token: kind for kind, token in placeholders.items()}
        self.kinds_by_id = {tokenizer.convert_tokens_to_ids(token): kind for token, kind in self.kinds.items()}
        self.pattern = re.compile(f"(?<!{MARK})(?:{any_of(self.kinds)})")

    def _by_kind(self, found: Found) -> dict[str, Iterator[tuple[Media, Span]]]:
        """A template may move images ahead of recordings. It keeps the order within each kind."""
        return {kind: iter([each for each in found if each[0].kind == kind]) for kind in self.kinds.values()}

    def with_surroundings(self, laid: RenderedDialogue, found: Found, where: str) -> RenderedDialogue:
        written = [self.kinds[each] for turn in laid.examples[-1] for each in self.pattern.findall(turn.context)]
        if sorted(written) != sorted(media.kind for media, _ in found):
            raise Refusal(
                f"{where}: the messages have {len(found)} images or recordings, and the chat template writes the "
                f"token for {len(written)}.",
                OTHER_TEMPLATE,
            )

        def example(turns: list[Turn]) -> list[Turn]:
            waiting = self._by_kind(found)

            def surrounded(placeholder: re.Match[str]) -> str:
                _, span = next(waiting[self.kinds[placeholder[0]]])
                return span.before + placeholder[0] + span.after

            return [turn._replace(context=self.pattern.sub(surrounded, turn.context)) for turn in turns]

        return replace(laid, examples=list(map(example, laid.examples)))

    def with_spans(self, sequence: Uncut, found: Found) -> Uncut:
        ids, waiting = sequence.tokens.ids, self._by_kind(found)
        places = np.flatnonzero(np.isin(ids, list(self.kinds_by_id))).tolist()
        own = [next(waiting[self.kinds_by_id[int(ids[at])]]) for at in places]
        held = tuple(media._replace(start=at, end=at + 1) for at, (media, _) in zip(places, own, strict=True))
        spans = [span for _, span in own]

        def moved(place: int) -> int:
            return place + sum(len(span.ids) - 1 for at, span in zip(places, spans, strict=True) if at < place)

        starts, ends = (list(map(moved, each)) for each in (sequence.response_starts, sequence.response_ends))
        return Uncut(spliced(sequence.tokens._replace(media=held), spans), starts, ends)


def spliced(sequence: Tokens, spans: Sequence[Span]) -> Tokens:
    """With these tokens for its media. None of them is trained."""
    ids, masks, placed, read, length = [], [], [], 0, 0
    for media, span in zip(sequence.media, spans, strict=True):
        ids += [sequence.ids[read : media.start], span.ids]
        masks += [sequence.loss_mask[read : media.start], np.zeros(len(span.ids), np.bool_)]
        start = length + media.start - read
        read, length = media.end, start + len(span.ids)
        placed.append(media._replace(start=start, end=length))
    whole = np.concatenate([*ids, sequence.ids[read:]]), np.concatenate([*masks, sequence.loss_mask[read:]])
    return Tokens(*whole, sequence.shared, tuple(placed))
