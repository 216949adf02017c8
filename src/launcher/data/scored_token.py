"""Which token a score head reads, so that training scores the one that transformers will at inference."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from launcher.data.chat.tokenise import Tokeniser
from launcher.data.examples import Tokens
from launcher.models.classifiers import appended_tokens, pad_token
from launcher.spec.schema import Spec


class ScoredToken:
    """Ends a sequence as it ends at inference, and masks all but its last token that is not padding."""

    def __init__(self, tokenizer: Any, tokeniser: Tokeniser, added_tokens: Collection[int], spec: Spec) -> None:
        self.limit, self.pad = spec.data.max_length, pad_token(tokenizer)
        self.appended = appended_tokens(tokenizer)
        self.closing: list[int] = []
        """What the template writes after the last end token. A score is asked for on the finished dialogue."""
        if tokenizer.chat_template and not spec.data.train_after_end:  # with that key, the response has it already
            turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}]
            ids = tokeniser.text(tokenizer.apply_chat_template(turns, tokenize=False, **spec.model.template_args))
            last = max((at for at, token in enumerate(ids) if token in added_tokens), default=len(ids))
            self.closing = ids[last + 1 :]

    def of_templated(self, ids: Sequence[int]) -> Tokens:
        """A template's text is tokenised with no additions."""
        return self.of_tokens([*ids, *self.closing])

    def of_document(self, ids: Sequence[int]) -> Tokens:
        """The tokenizer appends its own tokens to a plain text, even one that it has cut."""
        return self.of_tokens([*ids[: self.limit - len(self.appended)], *self.appended])

    def of_response(self, ids: Sequence[int]) -> Tokens:
        """With no template. It may end in those tokens already."""
        has_ending = list(ids[-len(self.appended) :]) == self.appended
        return self.of_tokens(ids) if has_ending else self.of_document(ids)

    def of_tokens(self, ids: Sequence[int]) -> Tokens:
        kept = np.array(ids[: self.limit], dtype=np.int32)
        return Tokens(kept, self.last_token(kept))

    def last_token(self, ids: NDArray[np.int32]) -> NDArray[np.bool_]:
        mask: NDArray[np.bool_] = np.arange(len(ids)) == max(np.flatnonzero(ids != self.pad), default=0)
        return mask
