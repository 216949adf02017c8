"""An encoder or a sequence-to-sequence model, as objectives see it. The methods are named as `LanguageModel`'s are."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from launcher.data.batch import Batch, collate
from launcher.data.examples import Example
from launcher.data.formats.base import RowFormat
from launcher.data.parsing.tokenised import IGNORED
from launcher.data.plain_encoder import TYPES
from launcher.models.embedding import dense_weights, embedder_of
from launcher.models.heads import head_of
from launcher.spec.schema import Spec
from launcher.tasks.causal_lm.model import TokenLosses
from launcher.tasks.encoder import stock
from launcher.tasks.encoder.pooling import Dense, pool


def _padded(rows: Sequence[Any], value: int) -> Tensor:
    width = max(map(len, rows))
    return torch.tensor(np.stack([np.pad(row, (0, width - len(row)), constant_values=value) for row in rows]))


def lay_out(examples: Sequence[Example], pad: int, writes: bool) -> Batch:
    """Beside the model's own arguments, `inputs` has `labels` for a model that `writes`, and otherwise a `mask`."""
    sequences = [each for example in examples for each in example.sequences]
    batch = collate(sequences, packed=False)
    texts = [each.ids[~each.loss_mask] if writes else each.ids for each in sequences]
    inputs = {
        "input_ids": _padded(texts, pad).long(),
        "attention_mask": _padded([np.ones(len(each), np.int64) for each in texts], 0),
    }
    if writes:
        inputs["labels"] = _padded([each.ids[each.loss_mask] for each in sequences], IGNORED).long()
        batch["positions"] = torch.nonzero(inputs["labels"].flatten() != IGNORED)[:, 0]
    else:
        inputs["mask"] = _padded([each.loss_mask for each in sequences], 0)
    if TYPES in examples[0].fields:
        runs = [np.array(own) for example in examples for own in example.fields[TYPES]]
        inputs["token_type_ids"] = _padded([np.repeat(each[:, 0], each[:, 1]) for each in runs], 0)
    batch["inputs"], batch["lengths"] = inputs, [len(each) for each in texts]
    return batch


def micro_batch(examples: Sequence[Example], row_format: RowFormat, pad: int) -> Batch:
    batch = lay_out(examples, pad, head_of(row_format.spec).predicts_tokens)
    of_rows = [Example(each.sequences, {k: v for k, v in each.fields.items() if k != TYPES}) for each in examples]
    return row_format.collate(of_rows, batch)


class EncoderModel(nn.Module):
    """`policy` is transformers' own model."""

    def __init__(self, policy: Any, spec: Spec) -> None:
        super().__init__()
        self.policy, self.embedder = policy, embedder_of(spec) if stock.embeds(spec) else None
        self.dense = nn.ModuleDict(
            {name: Dense(each) for name, each in (self.embedder.dense if self.embedder else {}).items()}
        )
        self.unpadded = spec.memory.micro_batch_tokens == 1
        """Whether even a pair's two sequences are run apart."""
        self.options = {} if spec.model.family == "encoder" else {"use_cache": False}

    def _run(self, inputs: dict[str, Tensor]) -> Any:
        return self.policy(**{name: each for name, each in inputs.items() if name != "mask"}, **self.options)

    def scores(self, batch: Batch) -> Tensor:
        parts = [batch["inputs"]]
        if self.unpadded:
            places = enumerate(batch["lengths"])
            parts = [{name: each[at : at + 1, :length] for name, each in parts[0].items()} for at, length in places]
        return torch.cat([self._run(each).logits.float() for each in parts])

    def embeddings(self, batch: Batch) -> Tensor:
        """Of length 1."""
        assert self.embedder
        pooled = pool(self.embedder.poolings, self._run(batch["inputs"])[0], batch["inputs"]["mask"])
        for layer in self.dense.values():
            pooled = layer(pooled)
        return functional.normalize(pooled.float(), dim=1)

    def _logits(self, batch: Batch) -> Tensor:
        """(targets, vocabulary)"""
        inputs = dict(batch["inputs"])
        labels = inputs.pop("labels")
        if shifted := getattr(self.policy, "prepare_decoder_input_ids_from_labels", None):
            inputs["decoder_input_ids"] = shifted(labels=labels)
        else:  # the model shifts them itself, and works out a loss that is not used
            inputs["labels"] = labels
        logits: Tensor = self._run(inputs).logits.flatten(0, 1).index_select(0, batch["positions"])
        return logits.float()

    def token_losses(self, batch: Batch) -> TokenLosses:
        return TokenLosses(functional.cross_entropy(self._logits(batch), batch["targets"], reduction="none"), None)

    def next_token_loss(self, batch: Batch, kl_beta: float) -> dict[str, Tensor]:
        logits, targets = self._logits(batch), batch["targets"]
        hits = {} if torch.is_grad_enabled() else {"token_accuracy": (logits.argmax(dim=1) == targets).sum()}
        return {"loss": functional.cross_entropy(logits, targets, reduction="sum"), **hits}


def build(spec: Spec, classes: Sequence[str], weights: bool, as_result: bool = False) -> EncoderModel:
    """Without `weights`, it is on the meta device."""
    policy = stock.load(spec, classes, as_result) if weights else stock.empty(spec, classes)
    with torch.device("cpu" if weights else "meta"):
        stock.choose_trained(policy, spec)
        model = EncoderModel(policy, spec)
    for folder, layer in model.dense.items() if weights else ():
        file = dense_weights(spec.model, folder)
        layer.load_state_dict(load_file(file) if file.suffix == ".safetensors" else torch.load(file, "cpu"))
    return model
