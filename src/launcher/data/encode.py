"""From rows to tokens, with a mark on each token that carries loss."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from launcher.data.chat import Rendered, Renderer
from launcher.data.formats import Document, Dropped, Format
from launcher.data.rows import Row
from launcher.spec.schema import Spec

IGNORED = -100
_BATCH_CHARACTERS = 2**18


class Tokens(NamedTuple):
    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]

    def labels(self) -> NDArray[np.int64]:
        return np.where(self.trained, self.ids, IGNORED).astype(np.int64)


Example = tuple[Tokens, ...]
"""One sequence, or the chosen and the rejected."""


class Encoder:
    def __init__(self, tokenizer: Any, spec: Spec) -> None:
        self.tokenizer = tokenizer
        self.renderer = Renderer(tokenizer, spec.model.template_args)
        self.max_length = spec.data.max_length
        self.train_on_all = spec.data.train_on == "all"
        self.bos: int | None = tokenizer.bos_token_id
        self.eos: int = tokenizer.eos_token_id
        self.adds_bos = self.bos is not None and tokenizer("a")["input_ids"][0] == self.bos
        self.rows = self.truncated = 0
        self.dropped: Counter[str] = Counter()
        self._unfinished: list[int] = []

    def prompt(self, text: str, as_dialogue: bool) -> list[int]:
        """Tokens to generate from, laid out as in training."""
        shown = self.renderer.prompt([{"role": "user", "content": text}]) if as_dialogue else text
        ids = self.tokenizer(shown, add_special_tokens=False)["input_ids"]
        return self._with_one_bos(ids, templated=as_dialogue and bool(self.tokenizer.chat_template))

    def _with_one_bos(self, ids: list[int], templated: bool) -> list[int]:
        if ids[:2] == [self.bos, self.bos]:
            return ids[1:]
        # A template that leaves BOS out does so on purpose: chat inference tokenises its text with no additions.
        needed = self.adds_bos and not templated and ids[:1] != [self.bos]
        return [self.bos, *ids] if needed and self.bos is not None else ids

    def encode(self, rows: Iterable[Row], layout: Format) -> Iterator[Example]:
        batch: list[list[Document | Rendered]] = []
        characters = 0
        for row in rows:
            self.rows += 1
            try:
                parts = layout.read(row)
            except Dropped as reason:
                self.dropped[str(reason)] += 1
                continue
            batch.append(
                [part if isinstance(part, Document) else self.renderer.render(part, row.where) for part in parts]
            )
            characters += sum(len(part.text) for part in batch[-1])
            if characters > _BATCH_CHARACTERS:
                yield from self._encode_batch(batch)
                batch, characters = [], 0
        yield from self._encode_batch(batch)

    def _encode_batch(self, batch: list[list[Document | Rendered]]) -> Iterator[Example]:
        if not batch:
            return
        texts = [part.text for parts in batch for part in parts]
        encodings = iter(self.tokenizer.backend_tokenizer.encode_batch(texts, add_special_tokens=False))
        for parts in batch:
            if isinstance(parts[0], Document):
                yield from self._windows(next(encodings).ids, parts[0].continues)
                continue
            whole = [self._mark(next(encodings), part) for part in parts if isinstance(part, Rendered)]
            cut = tuple(Tokens(ids[: self.max_length], trained[: self.max_length]) for ids, trained in whole)
            was_cut = any(len(sequence.ids) > self.max_length for sequence in whole)
            if all(sequence.trained.any() for sequence in cut):
                self.truncated += was_cut
                yield cut
            else:
                self.dropped["no response within data.max_length" if was_cut else "no assistant turn"] += 1

    def _mark(self, encoding: Any, rendered: Rendered) -> Tokens:
        starts, ends = np.array(encoding.offsets, dtype=np.int64).reshape(-1, 2).T
        marked = np.full(len(starts), self.train_on_all)
        for start, end in rendered.trained:
            marked |= (ends > start) & (starts < end)
        ids = self._with_one_bos(encoding.ids, templated=bool(self.tokenizer.chat_template))
        trained = np.concatenate([[False], marked])[-len(ids) :]
        trained[0] = False  # nothing comes before it to predict it from
        return Tokens(np.array(ids, dtype=np.int32), trained)

    def _windows(self, ids: list[int], continues: bool) -> Iterator[Example]:
        """Windows overlap by one token, so that each token of a document is a target exactly once."""
        ids = self._unfinished + ids if self._unfinished else self._with_one_bos(ids, templated=False)
        if not continues and ids[-1:] != [self.eos]:
            ids.append(self.eos)
        self._unfinished = []
        for start in range(0, len(ids), self.max_length - 1):
            window = ids[start : start + self.max_length]
            if continues and len(window) < self.max_length:
                self._unfinished = window
            elif len(window) > 1:
                yield (Tokens(np.array(window, dtype=np.int32), np.arange(len(window)) > 0),)
