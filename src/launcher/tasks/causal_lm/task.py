"""The built-in task: fine-tuning a causal language model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from launcher.data.batch import Batch, collate
from launcher.data.corpus import Corpus
from launcher.data.examples import Example, Tokens
from launcher.data.formats.base import RowFormat
from launcher.data.step_sources.base import Selection
from launcher.errors import RunError
from launcher.kernels import fp8
from launcher.kernels.attention_choice import Candidates
from launcher.kernels.mixers import find_mixers
from launcher.kernels.onednn import use_onednn
from launcher.models import experts
from launcher.models.heads import head_of
from launcher.models.heads.base import Head
from launcher.models.towers import is_multimodal
from launcher.objectives import Objective
from launcher.parallel.context import ContextGroup
from launcher.plan.schema import Plan
from launcher.tasks.causal_lm.model import EXPERT_LOADS, LanguageModel
from launcher.tasks.corpus_task import CorpusTask
from launcher.tasks.protocol import Measure, Split
from launcher.transforms.tiling import find_mlps

if TYPE_CHECKING:
    from launcher.objectives.base import Collate
    from launcher.tasks.causal_lm.media import MediaBatches

_NEARLY_ALL = 0.95
_EXAMPLES = "examples whose media are not yet decoded"


def micro_batch(
    objective: Objective, row_format: RowFormat, head: Head, examples: list[Example], lay_out: Collate
) -> Batch:
    """The objective lays the sequences out, the head says where it reads, and the row format adds its fields."""
    batch = objective.collate(examples, lay_out)
    batch["positions"] = head.read_positions(batch["positions"])
    return row_format.collate(examples, batch)


class CausalLM(CorpusTask):
    """A recipe's model, data and objective as a `Task`. The loop treats it as it does a user's own."""

    def __init__(self, plan: Plan, corpus: Corpus) -> None:
        super().__init__(plan, corpus)
        self.head, self.pads = head_of(plan.spec), not plan.packing
        self.context: ContextGroup | None = None
        self.first_head: Tensor | None = None
        """The weight of a new head, as the run begins with it."""
        self.reads_files = bool(plan.spec.model.media)

    @cached_property
    def media(self) -> MediaBatches | None:
        if not self.spec.model.media:
            return None
        from launcher.tasks.causal_lm.media import MediaBatches

        return MediaBatches(self.plan)

    def build_model(self) -> nn.Module:
        from launcher.tasks.causal_lm.build import build_language_model, mapped_loader  # peft takes seconds to import

        plan, corpus = self.plan, self.corpus
        load = mapped_loader(self.spec, self.dtype)
        model = build_language_model(
            self.spec, load, corpus.vocabulary, plan.packing, plan.chunked_loss, weights=True, classes=corpus.classes
        )
        if plan.context_size > 1:
            model.context = self.context = ContextGroup.join(plan.context_size)
        policy = model.policy
        self.first_head = self.head.new_weight(policy)
        # These kinds have weights that only route, that are read past their adapter, or that wait for an image.
        self.may_skip_parameters = bool(
            experts.fused_experts(policy)
            or find_mixers(policy)
            or is_multimodal(policy.config)
            or hasattr(policy.config, "cross_attention_layers")
        )
        return model

    def tokenwise(self, model: LanguageModel) -> Sequence[nn.Module]:
        return find_mlps(model)

    def on_device(self, model: LanguageModel, device: torch.device) -> str | None:
        """Each fast kernel is switched on once it has matched the plain path on this device."""
        if self.spec.speed.fp8 and (wrong := fp8.fault(device, self.dtype)):
            raise RunError(f"FP8 does not work on this device: {wrong}.", "Use speed.fp8=false.")
        shares = bool(self.plan.sampling and self.plan.sampling.shares_prompts)
        notices = [model.use_flash(device, self.dtype, shares)] if self.plan.flash_attention else []
        # Another FlashAttention would take over the towers' and dropout's calls too, for which it is not proved.
        if model.flash_sizes and not (self.spec.model.media or self.spec.model.dropout):
            notices += self._choose_attention(model, device, shares)
        # ZeRO-3 has a `linear` of its own.
        if device.type == "cpu" and not self.spec.model.train_towers and self.plan.zero_stage < 3:
            use_onednn(model.towers)
        # On a CPU, timings are too noisy to decide by.
        timed = device.type == "cuda" and self.spec.speed.fused == "auto"
        for name, fusion in model.fusions.items():
            if fault := fusion.prove(device, self.dtype, timed):
                notices.append(f"The {name} fusion is left out, because {fault.rstrip('.')}.")
        return " ".join(filter(None, notices)) or None

    def _choose_attention(self, model: LanguageModel, device: torch.device, shares: bool) -> list[str]:
        data = self.plan.data
        usual = (
            round(data.tokens / data.examples / self.corpus.row_format.sequences) if data else self.spec.data.max_length
        )
        repeats = bool(data and usual >= _NEARLY_ALL * data.longest and not self.plan.sampling)
        takes_cudnn, notices = Candidates(device, self.dtype, model.flash_sizes, shares, usual).choose(repeats)
        model.repeated_length = data.longest if data and takes_cudnn else None
        return notices

    def costs(self, split: Split) -> Any:
        costs = super().costs(split)
        if self.pads and self.media:  # a batch is padded to its idle sequence too
            return costs.clip(min=self.media.idle_tokens * self.corpus.row_format.sequences)
        return costs

    def filler(self) -> Example:
        """Two tokens of the first example."""
        first = self.corpus.train[0]
        texts = (each.without_media() for each in first.sequences)
        sequences = tuple(Tokens(np.resize(each.ids, 2), np.array([False, True])) for each in texts)
        return Example(sequences, first.fields)

    def collate(self, examples: list[Example]) -> Batch:
        lay_out = partial(collate, packed=self.plan.packing)
        batch = micro_batch(self.objective, self.corpus.row_format, self.head, examples, lay_out)
        if self.media:
            self.media.check(examples)
            self.media.expect(examples)
            return cast("Batch", {**batch, _EXAMPLES: examples})
        return self.context.split(batch) if self.context else batch

    def read_ahead(self, examples: list[Example]) -> None:
        if self.media:
            self.media.expect(examples)

    def load(self, batch: Any) -> Any:
        if not self.media:
            return batch
        return micro_batch(self.objective, self.corpus.row_format, self.head, batch[_EXAMPLES], self.media.collator)

    def preview(self, split: Split, examples: Selection, measure: Measure) -> None:
        self.objective.before_passes(examples, lambda others: measure(others, [each.size for each in others]))

    def count(self, batch: Batch) -> int:
        return self.objective.count(batch)

    def loss(self, model: LanguageModel, batch: Batch) -> dict[str, Tensor]:
        return model.sums(self.objective, batch)

    def example_losses(self) -> Callable[[Any, Any], Tensor] | None:
        return self.objective.example_losses()

    def metrics(self, means: dict[str, Any]) -> dict[str, float]:
        loads = means.pop(EXPERT_LOADS, None)
        means = self.objective.metrics(means)
        return means if loads is None else means | experts.balance(loads)
