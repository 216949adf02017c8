"""For the planner: the micro-batch that asks the most of the towers, and what a limit on images would make of it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from launcher.data.cache import TokenCache
from launcher.data.examples import Example, Tokens
from launcher.data.media.collating import MediaCollator
from launcher.data.media.items import Media
from launcher.data.media.processing import Processing
from launcher.data.media.survey import Survey
from launcher.data.schema import DataFacts

_FEWEST_TOKENS = 64


def _heaviest(survey: Survey, room: int, most_sequences: int) -> list[Media]:
    """Those of the largest sequence, and then of as many of the densest as fit beside it."""
    copies = min(max(0, room - survey.largest.tokens) // survey.densest.tokens, most_sequences - 1)
    return survey.largest.made_up + survey.densest.made_up * copies


def with_media(
    examples: Sequence[Example], collator: MediaCollator, survey: Survey, most_sequences: int
) -> list[Example]:
    """The planner's made-up examples, each sequence opening with as many of those as it has room for."""
    room = sum(example.size for example in examples)
    waiting = _heaviest(survey, room, most_sequences)

    def filled(sequence: Tokens) -> Tokens:
        own: list[Media] = []
        free = len(sequence.ids) - 1
        while waiting and (length := len(collator.processing.span(waiting[0].kind, waiting[0].size).ids) + 1) <= free:
            own.append(waiting.pop(0))
            free -= length
        opening = collator.sequence_of(own)
        count = len(opening.ids)
        ids, loss_mask = (
            np.append(opening.ids, sequence.ids[count:]),
            np.append(opening.loss_mask, sequence.loss_mask[count:]),
        )
        return Tokens(ids, loss_mask, media=opening.media)

    return [replace(example, sequences=tuple(map(filled, example.sequences))) for example in examples]


def image_limits(survey: Survey) -> Iterator[dict[str, Any]]:
    """To try when the job does not fit."""
    limit = 2 ** (survey.most_tokens - 1).bit_length() // 2 if "image" in survey.counts else 0
    while limit >= _FEWEST_TOKENS:
        yield {"data.max_image_tokens": limit}
        limit //= 2


def as_processed_by(processing: Processing, data: DataFacts) -> DataFacts:
    """The same rows' lengths under another limit on images, with no file read again."""
    survey, longest = Survey(), 0
    for cache in (TokenCache(Path(each)) for each in (*data.train_caches, data.eval_cache) if each):
        for sequence in (each for index in range(len(cache)) for each in cache[index].sequences):
            spans = {each: processing.span(each.kind, each.size) for each in sequence.media}
            media = [each._replace(start=0, end=len(spans[each].ids)) for each in sequence.media]
            length = (
                len(sequence.ids)
                + sum(each.end for each in media)
                - sum(each.end - each.start for each in sequence.media)
            )
            longest = max(longest, length)
            if media:
                survey += Survey.of(length, media, lambda each: processing.span(each.kind, each.size).input_bytes)
    return data.model_copy(update={"longest": longest, "media_survey": survey})
