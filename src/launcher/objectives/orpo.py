"""Odds-ratio preference optimisation: next-token loss on the chosen sequence, and a push away from the rejected."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, ClassVar, Literal

from launcher.objectives.base import Objective
from launcher.settings import Positive, Section

if TYPE_CHECKING:
    from torch import Tensor

    from launcher.data.batch import Batch
    from launcher.data.examples import Example
    from launcher.objectives.base import Collate, Measure
    from launcher.tasks.causal_lm.model import LanguageModel


class Settings(Section):
    """The `orpo.*` keys."""

    beta: Positive = 0.1
    """Weight of the odds-ratio term, which the paper calls lambda."""
    likelihood: Literal["sequence", "response"] = "sequence"
    """The next-token loss: a mean over the chosen sequences' tokens, or over the pairs of each response's own mean."""


class Orpo(Objective):
    """Trains on pairs with no reference model."""

    sections: ClassVar = {"orpo": Settings}
    pairs = True
    tokens_a_pair = 1.0
    """Of the step's chosen sequences. The planner and the trial step run `loss` with this stand-in."""

    def describe(self) -> str:
        return f"ORPO, beta {self.spec.get('orpo.beta'):g}"

    def before_passes(self, examples: Iterable[Example], measure: Measure) -> None:
        """The next-token loss is a mean over the step's tokens, and the loop divides by its pairs."""
        counts = [int(example.sequences[0].is_text[1:].sum()) for example in examples]
        self.tokens_a_pair = sum(counts) / len(counts)

    def collate(self, examples: list[Example], collate: Collate) -> Batch:
        """As in TRL, the next-token loss covers the chosen sequence's prompt too. The odds are of responses alone."""
        import numpy as np
        import torch

        given = [sequence for example in examples for sequence in example.sequences]
        covers_prompt = self.spec.get("orpo.likelihood") == "sequence"
        widened = [
            each._replace(loss_mask=each.is_text & (np.arange(len(each.ids)) > 0))
            if covers_prompt and index % 2 == 0
            else each
            for index, each in enumerate(given)
        ]
        in_response = np.concatenate([own.loss_mask[wide.loss_mask] for own, wide in zip(given, widened, strict=True)])
        batch = collate(widened)
        batch["in_response"] = torch.tensor(in_response)
        return batch

    def loss(self, model: LanguageModel, batch: Batch) -> dict[str, Tensor]:
        import torch
        from torch.nn import functional

        losses = model.token_losses(batch).policy.split(batch["target_counts"])
        masks = batch["in_response"].split(batch["target_counts"])
        # A response's probability p is the geometric mean of its tokens', and its odds are p / (1 - p).
        logprobs = -torch.stack([(own * mask).sum() / mask.sum() for own, mask in zip(losses, masks, strict=True)])
        log_odds = logprobs - torch.log(-torch.expm1(logprobs.clamp(max=-1e-7)))
        margins = log_odds[0::2] - log_odds[1::2]
        if self.spec.get("orpo.likelihood") == "sequence":
            likelihood = torch.cat(losses[0::2]).sum() / self.tokens_a_pair
        else:
            likelihood = -logprobs[0::2].sum()
        loss = likelihood - self.spec.get("orpo.beta") * functional.logsigmoid(margins).sum()
        return {"loss": loss, "nll": likelihood, "margin": margins.sum(), "accuracy": (margins > 0).sum()}
