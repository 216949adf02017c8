"""The built-in engine for prompts with images or audio, which continuous batching does not take.

It runs the model's own forward pass and cache. A prompt goes through once, and its rollouts then go on side by side.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import numpy as np
import torch

from launcher.data.examples import Tokens
from launcher.data.media.collating import MediaCollator, token_types
from launcher.data.media.processing import Processing
from launcher.models.with_loss import to_device
from launcher.rl.drawing import draw
from launcher.rl.engines.base import Completion, Engine, Request, Setup


class WithMedia(Engine):
    """Its draws are those of `Builtin`, except that it never draws a token that stands for an image or a recording."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.processing, self.device = Processing(setup.spec), setup.weights.device
        self.collator = MediaCollator(self.processing, setup.weights.copy, packed=False)
        self.barred = self.processing.tokenizer.convert_tokens_to_ids(sorted(self.processing.token_names))

    @contextmanager
    def awake(self) -> Iterator[None]:
        dtype = self.setup.weights.dtype
        mixed = dtype != torch.float32
        with (
            self.setup.weights.whole_model() as self.model,
            torch.no_grad(),
            torch.autocast(self.device.type, dtype if mixed else None, enabled=mixed, cache_enabled=False),
        ):
            yield

    def _read_prompt(self, request: Request) -> tuple[Any, int]:
        """The model's outputs at its last token, and the position of the next."""
        prompt = Tokens(np.array(request.ids, np.int32), np.zeros(len(request.ids), np.bool_), media=request.media)
        inputs = {"input_ids": torch.tensor([request.ids]), "position_ids": torch.arange(len(request.ids))[None]}
        if request.media:
            processed = self.processing.run(request.media)
            types = token_types(prompt, processed, 0)
            inputs |= {name: each[None] for name, each in types.items()} | processed.inputs
            if self.collator.rope_index:
                inputs["position_ids"] = self.collator.positions([prompt], [types], processed)
        outputs = self.model(**to_device(inputs, self.device), use_cache=True, logits_to_keep=1)
        return outputs, int(inputs["position_ids"][..., -1].max()) + 1

    def _sample(self, requests: list[Request]) -> list[Completion]:
        """All have the same prompt."""
        outputs, position = self._read_prompt(requests[0])
        name = "cache" if "cache" in outputs else "past_key_values"  # transformers renamed it
        cache, logits = outputs[name], outputs.logits[:, -1].expand(len(requests), -1)
        completions = [Completion([], []) for _ in requests]
        running, rows = list(range(len(requests))), [0] * len(requests)
        for count in range(requests[0].max_tokens):
            seeds = [(*requests[each].seed, len(requests[each].ids) + count) for each in running]
            tokens, logprobs = draw(logits.float(), self.temperature, seeds, self.barred)
            for each, token, logprob in zip(running, tokens.tolist(), logprobs.tolist(), strict=True):
                completions[each].ids.append(token)
                completions[each].logprobs.append(logprob)
            self.setup.heartbeat()
            going_on = [at for at, each in enumerate(running) if completions[each].ids[-1] not in self.setup.stop_ids]
            if not going_on or count + 1 == requests[0].max_tokens:
                break
            if count == 0 or len(going_on) < len(running):
                cache.reorder_cache(torch.tensor([rows[at] for at in going_on], device=self.device))
            running, rows = [running[at] for at in going_on], list(range(len(going_on)))
            ids = tokens[going_on, None]
            positions = torch.full_like(ids, position + count)
            logits = self.model(input_ids=ids, position_ids=positions, use_cache=True, **{name: cache}).logits[:, -1]
        return completions

    def generate(self, requests: list[Request]) -> list[Completion]:
        found, at_once = [], self.setup.plan.at_once
        for _, alike in groupby(requests, lambda each: (each.ids, each.media, each.max_tokens)):
            group = list(alike)
            for start in range(0, len(group), at_once):
                found += self._sample(group[start : start + at_once])
        return found
