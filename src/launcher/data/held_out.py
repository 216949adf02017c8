"""Keeping evaluation examples apart from training ones.

Rows that share a prompt go to the same side, or the evaluation would measure what was memorised. A prompt that very
many rows share, such as "Write a poem.", tells them no more apart than a system prompt does. Those rows are kept apart
only where they are equal throughout.
"""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from launcher.data.dialogue import Message
from launcher.data.order import Indices, permutation

Keys = NDArray[np.uint64]
"""For each example, the hash of its row's prompt and the hash of its row's tokens."""
PROMPT, TOKENS = 0, 1

_HELD_OUT_STREAM = 2**32
_GREETING = 32  # characters; an opening this short may be shared by dialogues that have nothing else in common
_MOST_SHARING = 256


def key_of(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())


def prompt_key(messages: Sequence[Message]) -> int:
    """Of all that is said before the first trained answer, whatever its case and spacing."""
    said, asked, is_answered = [], 0, False
    for message in messages:
        is_answered |= message.role == "assistant" and message.trained
        if is_answered and asked >= _GREETING:
            break
        if not (is_answered and message.role == "assistant"):
            said.append(message.content)
            asked += len(message.content) if message.role == "user" else 0
    return text_key("\0".join(said))


def text_key(text: str) -> int:
    return key_of(" ".join(text.casefold().split()).encode())


def _numbered(keys: NDArray[np.generic]) -> Indices:
    """Equal keys get the same number, counted in the order in which they first occur."""
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    numbers: Indices = np.argsort(np.argsort(first))[inverse]
    return numbers


def _most_sharing(rows: int) -> int:
    return max(1, min(rows // 2, _MOST_SHARING))


def _groupings(rows: Indices, keys: Keys | None) -> Iterator[Indices]:
    """Each example's group, the widest kind of group first."""
    if keys is not None:
        yield _numbered(keys[:, PROMPT])
        yield _numbered(keys[:, TOKENS])
    yield rows


def draw(starts: NDArray[np.bool_], keys: Keys | None, count: int, seed: int) -> Indices:
    """At least `count` examples. `starts` marks each row's first; a row's examples always stay together.

    With `keys`, so do the rows that share a prompt. Where those groups are too large, equal rows still do.
    """
    rows = np.cumsum(starts) - 1
    for groups in _groupings(rows, keys):
        examples, sharing = np.bincount(groups), np.bincount(groups[starts])
        order = permutation(len(examples), seed, _HELD_OUT_STREAM)
        order = order[sharing[order] <= _most_sharing(int(starts.sum()))]
        # A group that would by itself be more than was asked for is the last choice.
        order = order[np.argsort(sharing[order] > count, kind="stable")]
        if examples[order].sum() >= count:
            break
    before = np.cumsum(examples[order]) - examples[order]
    return np.flatnonzero(np.isin(groups, order[before < count]))


def are_duplicates(starts: NDArray[np.bool_], keys: Keys) -> NDArray[np.bool_]:
    """Which examples are of a row that an earlier one equals."""
    is_later = np.ones(int(starts.sum()), dtype=np.bool_)
    is_later[np.unique(keys[starts, TOKENS], return_index=True)[1]] = False
    return is_later[np.cumsum(starts) - 1]


def repeats_evaluation(train: Keys, evaluation: Keys) -> NDArray[np.bool_]:
    """Which training examples a named evaluation set has too, by their prompt."""
    groups = _numbered(train[:, PROMPT])
    is_common = np.bincount(groups)[groups] > _most_sharing(len(train))
    same_prompt, same_tokens = (np.isin(train[:, part], evaluation[:, part]) for part in (PROMPT, TOKENS))
    return (same_prompt & ~is_common) | same_tokens


def overlap(train: Keys, evaluation: Keys) -> int:
    """How many evaluation examples have a prompt that is trained on."""
    return int(np.isin(evaluation[:, PROMPT], train[:, PROMPT]).sum())
