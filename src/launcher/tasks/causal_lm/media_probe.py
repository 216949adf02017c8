"""Which shortcuts give a model's own outputs on images and audio. The real processor feeds a small copy of it."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from launcher.data.batch import Batch
from launcher.data.encode import Encoder
from launcher.data.examples import Tokens
from launcher.data.media.collating import MediaCollator
from launcher.data.media.samples import samples
from launcher.errors import Refusal, first_line
from launcher.models.config import parts
from launcher.models.shrink import shrink
from launcher.models.towers import tower_modules
from launcher.tasks.causal_lm.model import LanguageModel
from launcher.tasks.causal_lm.probe import WINDOW, fault_of, with_random_weights

_VOCABULARY, _FIRST_TOKEN = 512, 8
_NAMES_A_TOKEN = re.compile(r"(?!pad_|bos_|eos_)\w+_token_(id|index)")


class MediaFaults(NamedTuple):
    """Why each shortcut cannot be taken, or None if it can."""

    packing: str | None
    chunked_loss: str | None
    sharing: str | None
    """Computing a prompt once for its rollouts."""
    lockstep: str | None
    """Sharding, for which a tower's layers must be called equally often whatever the images."""


def _with_few_tokens(
    config: Any, trusted: bool, used: set[int], narrow: bool
) -> tuple[Any, Callable[[Tensor], Tensor]]:
    """A small model, and what turns the real tokens into its own."""
    named = [(part, name) for part in parts(config) for name in vars(part) if _NAMES_A_TOKEN.fullmatch(name)]
    used = used | {token for part, name in named if isinstance(token := getattr(part, name), int)}
    known = torch.tensor(sorted(used))

    def renumbered(ids: Tensor) -> Tensor:
        return torch.searchsorted(known, ids) + _FIRST_TOKEN

    small = shrink(config, trusted, _VOCABULARY, WINDOW, narrow_towers=narrow)
    for part in parts(small):
        for name, token in list(vars(part).items()):
            if _NAMES_A_TOKEN.fullmatch(name) and isinstance(token, int):
                setattr(part, name, int(renumbered(torch.tensor(token))))
    return with_random_weights(small, trusted, whole=True), renumbered


@contextmanager
def _counting_calls(model: Any) -> Iterator[Counter[Any]]:
    """Of the towers' layers that have weights."""
    calls = Counter[Any]()
    with ExitStack() as hooks:
        for layer in (each for each in tower_modules(model) if list(each.parameters(recurse=False))):
            hooks.enter_context(layer.register_forward_hook(lambda module, *_: calls.update([module])))
        yield calls


def _fault(attempt: Callable[[], Tensor], expected: Tensor, mismatch: str) -> str | None:
    """Beside the largest value, since rounding adds up over a tower and hundreds of tokens."""
    largest = expected.abs().max()
    return fault_of(lambda: attempt() / largest, expected / largest, mismatch)


class _Probe:
    def __init__(self, encoder: Encoder, config: Any, empty: Any) -> None:
        assert encoder.processing
        self.processing, self.empty, spec = encoder.processing, empty, encoder.processing.spec
        made_up = samples(spec.model.media)
        self.sequences = [each.tokens(encoder) for each in made_up]
        stock = [each.stock_inputs(encoder) for each in made_up]
        used = {0, *np.concatenate([each.ids for each in self.sequences]).tolist()}
        self.problem = f"{config.model_type} cannot be trained on {' and '.join(spec.model.media)}"
        for narrow in (True, False):  # some projectors fit only a tower of its own width
            try:
                self.model, self.renumbered = _with_few_tokens(config, spec.model.trust_remote_code, used, narrow)
                with _counting_calls(self.model) as self.calls_for_one:
                    self.alone = [self.logits_alone(stock[0])]
                self.alone += map(self.logits_alone, stock[1:])
                break
            except Exception as error:
                failure = first_line(error)[:200]
        else:
            raise Refusal(f"{self.problem}: no small copy of it runs to check that on ({failure}).")

    def logits_alone(self, inputs: dict[str, Any]) -> Tensor:
        inputs = inputs | {"input_ids": self.renumbered(inputs["input_ids"])}
        logits: Tensor = self.model(**inputs, use_cache=False).logits[0, :-1]
        return logits

    def batch(self, sequences: list[Tokens], packed: bool) -> Batch:
        collator = MediaCollator(self.processing, self.empty, packed)
        batch = collator(sequences)
        # Every position is compared, an image's own too.
        starts = np.cumsum([0, *(batch["lengths"] if packed else [max(batch["lengths"])] * len(sequences))])
        batch["positions"] = torch.cat(
            [torch.arange(at, at + length - 1) for at, length in zip(starts, batch["lengths"], strict=False)]
        )
        batch["inputs"]["input_ids"] = self.renumbered(batch["inputs"]["input_ids"])
        return batch

    def faults(self, samples_groups: bool) -> MediaFaults:
        model, expected, states = self.model, torch.cat(self.alone), list[Tensor]()
        padded, plain = self.batch(self.sequences, packed=False), LanguageModel(model, None, False, False)
        noting_states = model.get_output_embeddings().register_forward_pre_hook(lambda _, given: states.extend(given))
        with noting_states, _counting_calls(model) as calls:
            fault = _fault(lambda: plain.features(model, padded), expected, "a batch would not give its own outputs")
        if fault:
            raise Refusal(f"{self.problem}: {fault}.")
        lockstep = None if calls == self.calls_for_one else "it calls its tower once for each image or recording"
        is_real, mismatch = padded["inputs"]["attention_mask"].bool(), "its towers stand outside its base model"
        chunked_loss = _fault(
            lambda: model.base_model(**padded["inputs"], use_cache=False)[0][is_real], states[0][is_real], mismatch
        )
        packed = LanguageModel(model, None, packed=True, chunked=False)
        mismatch = "packed sequences would not give this model's own outputs on images or audio"
        packing = _fault(lambda: packed.features(model, self.batch(self.sequences, True)), expected, mismatch)
        sharing = packing or (self._sharing_fault(packed) if samples_groups else None)
        return MediaFaults(packing, chunked_loss, sharing, lockstep)

    def _sharing_fault(self, packed: LanguageModel) -> str | None:
        prompt, own_tokens = self.sequences[0], 4
        family = self.batch([prompt, prompt._replace(shared=len(prompt.ids) - own_tokens)], packed=True)
        expected = torch.cat([self.alone[0], self.alone[0][1 - own_tokens :]])
        mismatch = "this model mixes tokens outside its attention"
        return _fault(lambda: packed.features(self.model, family), expected, mismatch)


@torch.no_grad()
def probe_media(encoder: Encoder, config: Any, empty: Any) -> MediaFaults:
    """It refuses a model for which even a padded batch differs from its prompts one by one."""
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        assert encoder.processing
        return _Probe(encoder, config, empty).faults(bool(encoder.processing.spec.chosen_objective.sampling))
