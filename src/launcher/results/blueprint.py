"""A run's model as stock transformers and peft will build it: its class, names and shapes, with no values."""

import copy
import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from peft import get_peft_model

from launcher.models import hub
from launcher.models.adapters import fully_trained, peft_config
from launcher.models.changes import resolved_changes, with_changes
from launcher.models.config import read_config
from launcher.models.heads import head_of
from launcher.models.loading.load import empty_model
from launcher.models.quantize import FORMATS, quantized_weights
from launcher.models.stored_formats import kept_format
from launcher.models.towers import Renamer, language_modules
from launcher.models.vocabulary import has_tied_head, untie_head
from launcher.results.inputs import Inputs
from launcher.spec.schema import Lora, Spec


class Blueprint:
    """Results have a multimodal checkpoint's whole class, as servers expect. Without `whole`, it is the text's."""

    def __init__(self, spec: Spec, inputs: Inputs, classes: Sequence[str], whole: bool = True) -> None:
        self.spec, self.inputs, self.whole = spec, inputs, whole
        self.trusted, self.tokenizer = spec.model.trust_remote_code, inputs.tokenizer
        self.base_folder = hub.snapshot(spec.model.name or "", spec.model.revision, weights=True)
        self.own_config = read_config(inputs.files["config.json"].parent, self.trusted)
        self.config = with_changes(self.own_config, spec.model.config)
        self.base = empty_model(self.config, self.trusted, whole)
        """What the base's files are for."""
        self.in_training = empty_model(self.config, self.trusted, whole=bool(spec.model.media))
        self.rename = Renamer(self.in_training, self.base)
        """From the names in training to those here."""
        self.head = head_of(spec)
        self.head_config = self.head.config(classes, self.tokenizer)
        """What the config has for a head that is not the base's."""
        if "pad_token_id" in self.head_config:
            self.tokenizer.pad_token_id = self.head_config["pad_token_id"]

    @cached_property
    def changes(self) -> dict[str, Any]:
        """`model.config`, as the text config takes it."""
        return resolved_changes(self.own_config, self.spec.model.config)

    @cached_property
    def lora(self) -> Lora:
        lora = self.spec.lora
        renamed = {key: tuple(map(self.rename, getattr(lora, key))) for key in ("targets", "also_train")}
        return lora.model_copy(update=renamed)

    def stock(self, rows: int | None = None) -> Any:
        """A new model on the meta device, with that many rows in its embeddings."""
        model = copy.deepcopy(self.base)
        with torch.device("meta"):
            if rows:
                model.resize_token_embeddings(rows, mean_resizing=False)
            if self.spec.method != "full" and self.lora.untie_head and has_tied_head(model):
                untie_head(model)
            return self.head.as_stock(model, self.head_config)

    @cached_property
    def whole_modules(self) -> list[str]:
        """Those that are trained in full beside the adapters."""
        return fully_trained(self.stock(), self.lora, self.spec.model.trained_towers)

    def adapted(self, rows: int | None = None) -> Any:
        """`stock` inside peft's model. The whole modules are left unwrapped."""
        model = self.stock(rows)
        has_two_classes = type(self.base) is not type(empty_model(self.config, self.trusted))
        config = peft_config(model, self.lora, by_full_names=has_two_classes, towers=self.spec.model.trained_towers)
        with warnings.catch_warnings(action="ignore"), torch.device("meta"):
            return get_peft_model(model, config)

    @cached_property
    def quantized(self) -> dict[str, bool]:
        """The weights that training rounded, and whether each is stored as inputs by outputs."""
        if self.spec.method not in FORMATS or kept_format(self.spec, self.own_config):
            return {}
        model = self.stock().requires_grad_(False)
        for name in self.whole_modules:
            model.get_submodule(name).requires_grad_(True)
        reached = language_modules(model)
        found = quantized_weights(model, with_experts=self.lora.experts != "stock")
        return {name: transposed for name, transposed in found.items() if name.rpartition(".")[0] in reached}
