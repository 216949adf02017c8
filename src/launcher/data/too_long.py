"""What becomes of an example that has more tokens than `data.max_length`."""

from typing import NamedTuple

import numpy as np

from launcher.data.examples import Tokens

TOO_LONG = "more tokens than data.max_length"
NO_RESPONSE = "no response within data.max_length"
EQUAL_ONCE_CUT = "chosen and rejected that are equal within data.max_length"

Sequences = tuple[Tokens, ...]
"""Those of one example."""


class Uncut(NamedTuple):
    """A sequence of any length, and where its trained responses lie."""

    tokens: Tokens
    response_starts: list[int]
    response_ends: list[int]


def _first(sequence: Uncut, count: int) -> Tokens:
    """An image stays or goes whole."""
    ids, loss_mask, _, media = sequence.tokens
    count = next((each.start for each in media if each.start < count < each.end), count)
    return Tokens(ids[:count], loss_mask[:count], media=tuple(each for each in media if each.end <= count))


def cut(example: tuple[Uncut, ...], limit: int) -> Sequences:
    return tuple(_first(sequence, limit) for sequence in example)


def whole_responses(example: tuple[Uncut, ...], limit: int) -> Sequences | None:
    """Up to the last response that ends within the limit. A pair's responses are compared, so they stay or go whole."""
    if all(len(sequence.tokens.ids) <= limit for sequence in example):
        return cut(example, limit)
    ends = [end for end in example[0].response_ends if end <= limit]
    return (_first(example[0], ends[-1]),) if ends and len(example) == 1 else None


def _shares(prompt: int, response: int, room: int) -> tuple[int, int]:
    """The shorter part stays whole if it takes under half the room. Otherwise each keeps the same share of itself."""
    if 2 * response < room:
        most = response
    elif 2 * prompt < room:
        most = room - prompt
    else:
        most = int(room * (response / (prompt + response)))
    response = min(response, most)
    return min(prompt, room - response), response


def shortened(example: tuple[Uncut, ...], limit: int) -> Sequences:
    """Prompt and response each lose their end. Earlier exchanges are served first."""
    exchanges = [_exchanges(sequence) for sequence in example]
    kept: list[list[range]] = [[] for _ in example]
    room = limit
    for sides in zip(*exchanges, strict=False):
        if room <= 0:
            break
        prompt, response = _shares(len(sides[0][0]), max(len(answered) for _, answered in sides), room)
        room -= prompt + response
        for spans, (asked, answered) in zip(kept, sides, strict=True):
            spans += [asked[:prompt], answered[:response]]
    places = [np.array(sorted(place for span in spans for place in span), dtype=np.int64) for spans in kept]
    return tuple(
        Tokens(each.tokens.ids[at], each.tokens.loss_mask[at]) for each, at in zip(example, places, strict=True)
    )


def _exchanges(sequence: Uncut) -> list[tuple[range, range]]:
    """The places of each prompt and of its response."""
    bounds = zip([0, *sequence.response_ends], sequence.response_starts, sequence.response_ends, strict=False)
    return [(range(begin, start), range(start, end)) for begin, start, end in bounds]
