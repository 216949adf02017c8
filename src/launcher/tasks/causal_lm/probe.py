"""Which shortcuts equal a model's own forward pass and loss, tried on a small copy of its architecture."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from launcher.compat.transformers import set_attention
from launcher.data.batch import Batch, collate
from launcher.data.examples import Tokens
from launcher.errors import Refusal, first_line
from launcher.models.forward import restoring_forwards
from launcher.models.loading.load import build
from launcher.models.shrink import shrink
from launcher.parallel.context import Attend, ContextGroup
from launcher.tasks.causal_lm.model import LanguageModel
from launcher.transforms.tiling import find_mlps, tile

_VOCABULARY, WINDOW, _LENGTHS = 128, 4, (9, 3, 12)
TOLERANCE = 1e-4
_SOFT_CAPS = ("attn_logit_softcapping", "final_logit_softcapping")


class Faults(NamedTuple):
    """Why each shortcut cannot be taken, or None if it can."""

    packing: str | None
    chunked_loss: str | None
    context: str | None
    tiling: str | None


class _Recording(ContextGroup):
    """Keeps what goes into and comes out of each attention of a whole pack."""

    def __init__(self) -> None:
        super().__init__(1, 0)
        self.calls: list[tuple[torch.Tensor, ...]] = []

    def attend(self, attend: Attend, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        self.calls.append((query, key, value, attend(query, key, value)))
        return self.calls[-1][-1]


class _Replaying(ContextGroup):
    """The last of three ranks, whose slice begins inside an example. The recording stands in for the others."""

    def __init__(self, recording: _Recording) -> None:
        super().__init__(3, 2)
        self.calls = iter(recording.calls)

    def attend(self, attend: Attend, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        *whole, outputs = next(self.calls)
        own = slice(-query.shape[2], None)
        for found, wanted in zip((query, key, value), whole, strict=True):
            if not torch.allclose(found, wanted[:, :, own], rtol=TOLERANCE, atol=TOLERANCE):
                raise ValueError("attention's inputs differ")
        return outputs[:, own]


def small_model(config: Any, trust_remote_code: bool) -> Any:
    return with_random_weights(shrink(config, trust_remote_code, _VOCABULARY, WINDOW), trust_remote_code)


def with_random_weights(small: Any, trust_remote_code: bool, whole: bool = False) -> Any:
    for name in _SOFT_CAPS:
        if getattr(small.get_text_config(), name, None):
            setattr(small.get_text_config(), name, 1.0)  # so that it bites on small values
    # A tower keeps its default attention, as thousands of patches would take long in the plain one.
    model = build(small, torch.float32, trust_remote_code, whole, attn_implementation=None if whole else "eager").eval()
    if whole:
        set_attention(model.config.get_text_config(), "eager")
    # Fresh weights are near zero or exactly zero, where most mistakes would not show.
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=max(parameter.shape[-1:], default=1) ** -0.5)
    return model


def _check_causal(model: Any, padded: Batch, expected: torch.Tensor) -> None:
    """With no mask, padding is more text behind each example. No path can train a model that it changes."""
    inputs, kind = padded["inputs"], model.config.model_type
    tries = {
        "its outputs depend on padding": inputs,
        "it can see the tokens that it is to predict": {"input_ids": inputs["input_ids"]},
    }
    for reason, given in tries.items():
        try:
            found = model(**given, use_cache=False).logits.flatten(0, 1)[padded["positions"]]
        except Exception:  # packed sequences may still work, and otherwise the trial step reports it
            continue
        if (found - expected).norm() > 0.01 * expected.norm():
            fix = "Set is_decoder in its config.json." if getattr(model.config, "is_decoder", None) is False else ""
            raise Refusal(f"{kind} cannot be trained as a causal language model, because {reason}.", fix)


def fault_of(attempt: Callable[[], torch.Tensor], expected: torch.Tensor, mismatch: str) -> str | None:
    try:
        return None if torch.allclose(attempt(), expected, rtol=TOLERANCE, atol=TOLERANCE) else mismatch
    except Exception as error:  # any failure means that this architecture needs the plain path
        return f"{mismatch} ({first_line(error)[:100]})"


def _context_fault(model: LanguageModel, packed: Batch, logits: torch.Tensor) -> str | None:
    if model.mixer_batches:
        return "its recurrent or convolutional layers carry state from each token to the next"
    model.context = recording = _Recording()
    model.features(model.policy, packed)
    model.context = _Replaying(recording)
    part = model.context.split(packed)
    expected = logits[part["context_slice"]["targets_before"] :]
    return fault_of(lambda: model.features(model.policy, part), expected, "it mixes tokens outside its attention")


@torch.no_grad()
def probe(config: Any, trust_remote_code: bool) -> Faults:
    words = min(_VOCABULARY, getattr(config.get_text_config(), "vocab_size", _VOCABULARY))
    ids = [np.random.RandomState(length).randint(3, words - 1, length).astype(np.int32) for length in _LENGTHS]
    sequences = [Tokens(each, np.arange(len(each)) > 0) for each in ids]
    padded, packed = collate(sequences, packed=False), collate(sequences, packed=True)
    rows = [torch.tensor(each)[None].long() for each in ids]
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        try:
            model = small_model(config, trust_remote_code)
            alone = [model(input_ids=each, use_cache=False).logits[0, :-1] for each in rows]
        except Exception as error:
            reason = f"no small copy of this architecture runs to check it on ({first_line(error)[:100]})"
            return Faults(reason, reason, reason, reason)
        _check_causal(model, padded, logits := torch.cat(alone))
        chunked_loss = fault_of(
            lambda: LanguageModel(model, None, packed=False, chunked=True).next_token_loss(padded, 0)["loss"],
            functional.cross_entropy(logits, padded["targets"], reduction="sum"),
            "this model's logits are not a plain projection of its last hidden state",
        )
        with restoring_forwards(model):
            tile(find_mlps(model))
            tiling = fault_of(
                lambda: torch.cat([model(input_ids=each, use_cache=False).logits[0, :-1] for each in rows]),
                logits,
                "this model's MLPs do not treat each token alone",
            )
        packed_model = cache(lambda: LanguageModel(model, None, packed=True, chunked=False))
        packing = fault_of(
            lambda: packed_model().features(model, packed),
            logits,
            "packed sequences would not give this model's own outputs",
        )
        context = packing or _context_fault(packed_model(), packed, logits)
    return Faults(packing, chunked_loss, context, tiling)
