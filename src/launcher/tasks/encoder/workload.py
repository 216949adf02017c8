"""The workload of an encoder, from its config and, where it is prepared, the data."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from launcher.data.count import rows_at_hand
from launcher.data.examples import Example, Tokens
from launcher.data.facts import PreparedData
from launcher.data.formats import row_format_of
from launcher.models.config import random_settings
from launcher.models.heads import head_of
from launcher.plan.estimate.memory import PROCESS_BYTES
from launcher.plan.workload import Facts, Pass, Workload
from launcher.spec.schema import Precision, Spec
from launcher.tasks.encoder import stock
from launcher.tasks.encoder.model import EncoderModel, build, micro_batch
from launcher.tasks.encoder.starting_point import most_tokens
from launcher.tasks.head_classes import is_classifier

_ROWS_LOOKED_AT = 100


def encoder_facts(spec: Spec, prepared: PreparedData | None) -> Facts:
    rows = None if prepared else rows_at_hand(spec)
    return Facts(partial(EncoderWorkload, prepared), stock.base_config(spec).model_type, rows=rows)


class EncoderWorkload(Workload):
    """The whole model, on made-up sequences."""

    sizes_are_tokens, needs_values = True, True
    context_fault = "only a causal language model's packed sequences are split"
    tiling_fault = "only a causal language model's MLPs are tiled"

    def __init__(self, prepared: PreparedData | None, spec: Spec, precision: Precision) -> None:
        data = prepared and prepared.facts.model_copy(
            update={"longest": min(prepared.facts.longest, spec.data.max_length)}
        )
        super().__init__(spec.model.name or "", spec, precision, data)
        self.row_format = prepared.corpus.row_format if prepared else row_format_of(spec)
        self.config, self.sequences = stock.base_config(spec), self.row_format.sequences
        self.longest = (data.longest if data else spec.data.max_length) * self.sequences
        self.width = getattr(self.config.get_text_config(), "hidden_size", 0)
        self.smaller_methods = ("lora", "qlora") if spec.method == "full" else ()
        if stock.embeds(spec):
            rows = prepared.corpus.train if prepared else ()
            texts = (len(rows[at].fields["lengths"]) for at in range(min(len(rows), _ROWS_LOOKED_AT)))
            self.examples_a_row = max(texts, default=3)
        if data is None:
            self.assumptions.append(
                f"The data was not read: every text is taken to have {spec.data.max_length:,} tokens."
            )
        if spec.model.dropout and random_settings(self.config):
            self.variations.append("the model's dropout")

    def build(self) -> nn.Module:
        spec, classes = self.spec, self.row_format.classes
        model = build(spec, classes, weights=False)
        self.result_bytes = 4 * sum(each.numel() for each in model.parameters())
        self.writing_bytes = PROCESS_BYTES + 2 * self.result_bytes
        if spec.data.max_length == most_tokens(spec, model.policy):
            self.assumptions.append(
                f"data.max_length is {spec.data.max_length:,}, since the model has no more positions."
            )
        if spec.memory.micro_batch_tokens == 1:
            self.reasons["micro_batch_tokens"] = "each text goes alone, so that no padding can change its outputs"
        if is_classifier(self.config) and head_of(spec).auto_class and self.config.num_labels != (len(classes) or 1):
            self.warnings.append(
                f"The model's head has {self.config.num_labels} outputs, so a new last layer takes its place."
            )
        if spec.method != "full":
            self.assumptions.append("The result is a whole model, with the adapters merged.")
        self._note_embedder(model)
        return model

    def _note_embedder(self, model: EncoderModel) -> None:
        if embedder := model.embedder:
            prompts = {"anchors": embedder.query_prompt, "other texts": embedder.document_prompt}
            told = [
                f"Pooling is {' and '.join(embedder.poolings)}",
                *(f"{k} follow {v!r}" for k, v in prompts.items() if v),
            ]
            self.assumptions.append(f"{', '.join(told)}. A text has at most {self.spec.data.max_length:,} tokens.")

    def loss(self, model: Any, batch: Any) -> dict[str, Tensor]:
        return self.spec.chosen_objective.loss(model, batch)

    def worst_batch(self, wanted: Pass) -> Any:
        """Inputs and targets are padded apart, so in a micro-batch both may be nearly as long as an example."""
        length, writes = self.longest // self.row_format.sequences, head_of(self.spec).predicts_tokens
        mask = np.arange(2 * length) >= length if writes else np.ones(length, np.bool_)
        end = getattr(self.config, "eos_token_id", None)  # BART's and T5's classifiers read it
        ids = np.append(np.full(len(mask) - 1, 5), end if isinstance(end, int) else 5).astype(np.int32)
        example = Example((Tokens(ids, mask),) * self.row_format.sequences, self.row_format.made_up_fields(0))
        return micro_batch([example] * max(1, wanted.tokens // self.longest), self.row_format, pad=0)

    def tokenwise(self) -> Sequence[nn.Module]:
        return ()

    def activation_advice(self) -> Iterator[str]:
        return iter(())
