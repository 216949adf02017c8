"""Starting from an adapter that peft saved."""

import json
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from launcher.errors import Refusal, first_line
from launcher.models import hub
from launcher.models.classifiers import HEAD_SETTINGS, SCORE
from launcher.models.config import find_config
from launcher.models.heads import head_of
from launcher.models.loading.load import empty_model
from launcher.models.towers import Renamer, media_of, tower_modules
from launcher.models.vocabulary import embedding_names, has_tied_head, with_rows
from launcher.spec.schema import Medium, Spec

CHANGES_FILE = "config_changes.json"
"""Beside an adapter: what `model.config` or a score head changed in its base, as arguments of `from_pretrained`."""
PREFIX = "base_model.model."
_LOW_RANK = re.compile(r"(.*\.lora_(?:A|B|magnitude_vector))(?:\.weight)?")
_UNSUPPORTED = (
    *("rank_pattern", "alpha_pattern", "lora_bias", "trainable_token_indices", "layer_replication"),
    *("alora_invocation_tokens", "use_qalora", "use_bdlora", "arrow_config", "kasa_config"),
)
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq")
_MERGE = "Merge it into its base with peft, and give that folder as model.name."


def without_wrappers(name: str) -> str:
    """A weight's name before peft put its layer inside an adapter."""
    return name.replace(".base_layer", "")


class StartingAdapter:
    """The files that `model.adapter` names, under the names that the trained model has for their tensors."""

    def __init__(self, spec: Spec) -> None:
        self.model, self.name = spec.model, spec.model.adapter or ""
        self.replaces_head = not head_of(spec).predicts_tokens
        self.folder = hub.snapshot(self.name, None, weights=True, marker="adapter_config.json")
        try:
            self.config: dict[str, Any] = json.loads((self.folder / "adapter_config.json").read_bytes())
            saved = load_file(self.folder / "adapter_model.safetensors")
        except (OSError, ValueError, SafetensorError) as error:
            raise Refusal(f"cannot read the adapter in {self.folder}: {first_line(error)}") from None
        self._saved = {key.removeprefix(PREFIX): value for key, value in saved.items()}

    def _empty_base(self, whole: bool) -> Any:
        config, _ = find_config(self.model.name or "", self.model.revision, self.model.trust_remote_code)
        return empty_model(config, self.model.trust_remote_code, whole)

    @cached_property
    def _base(self) -> Any:
        return self._empty_base(whole=bool(self.model.media))

    @cached_property
    def _whole(self) -> Any:
        return self._empty_base(whole=True)

    @cached_property
    def _own_base(self) -> Any:
        """Of the class whose names its tensors have."""
        return self._whole if self.is_for_whole_model else self._empty_base(whole=False)

    @cached_property
    def _embedding_names(self) -> tuple[str, str]:
        return embedding_names(self._base)

    @cached_property
    def _rename(self) -> Renamer:
        return Renamer(self._own_base, self._base)

    def _in_use(self, names: Iterable[str]) -> list[str]:
        """Renamed, and without the output head's where a score head takes its place."""
        head = self._embedding_names[1].rpartition(".")[2]
        return [self._rename(name) for name in names if not (self.replaces_head and head in name.split("."))]

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for key, value in self._saved.items() for name in self._in_use([key])}

    @cached_property
    def is_for_whole_model(self) -> bool:
        """Whether it names its layers as a multimodal model does, where its language model has a class of its own."""
        rename = Renamer(self._whole, self._empty_base(whole=False))
        return any(rename(key) != key for key in self._saved)

    @cached_property
    def towers(self) -> tuple[Medium, ...]:
        """The media whose towers it adapts."""
        modules, of_towers = dict(self._whole.named_modules()), tower_modules(self._whole)
        adapted = {modules.get(key.partition(".lora_")[0]) for key in self._saved} & of_towers
        takes = media_of(self._whole.config) if adapted else ()
        return tuple(kind for kind in takes if adapted & set(self._whole.get_encoder(modality=kind).modules())) or takes

    @cached_property
    def whole_weights(self) -> dict[str, Tensor]:
        """What it holds beside its low-rank pairs: modules that were trained in full, and resized embeddings."""
        return {without_wrappers(key): value for key, value in self.tensors.items() if not _LOW_RANK.fullmatch(key)}

    @property
    def _embeddings(self) -> list[Tensor]:
        keys = [f"{name}.weight" for name in self._embedding_names]
        return [self.whole_weights[key] for key in keys if key in self.whole_weights]

    @property
    def vocabulary_size(self) -> int | None:
        """None if it leaves the embeddings to its base."""
        return next((len(weight) for weight in self._embeddings), None)

    def _unties_head(self) -> bool:
        """peft trains a copy of each module that it is to save, so a tied pair parts unless it is told otherwise."""
        if self.replaces_head or not self._embeddings or not has_tied_head(self._base):
            return False
        if len(self._embeddings) == 2:
            return not torch.equal(*self._embeddings)
        copied = {name.rpartition(".")[2] for name in self.config.get("modules_to_save") or ()}
        is_copy = any(name.rpartition(".")[2] in copied for name in self._embedding_names)
        return is_copy and not self.config.get("ensure_weight_tying")

    def _refuse_unsupported(self, fused: set[str]) -> None:
        config, whose = self.config, f"the adapter in {self.folder}"
        odd = [key for key in _UNSUPPORTED if config.get(key)]
        odd += ["bias"] if config.get("bias", "none") != "none" else []
        if config.get("peft_type") != "LORA" or odd:
            raise Refusal(
                f"{whose} uses {odd[0] if odd else config.get('peft_type')}, which lora.* cannot express.", _MERGE
            )
        if str(start := config.get("init_lora_weights")).lower().startswith(_CHANGING_THE_BASE):
            raise Refusal(
                f"{whose} has init_lora_weights={start}, so it fits only the changed base that peft makes for it.",
                _MERGE,
                "Or have peft save it as plain LoRA, with save_pretrained's path_initial_model_for_weight_conversion.",
            )
        if fused not in (set(), {"gate_up_proj", "down_proj"}, {"up_proj", "down_proj"}):
            raise Refusal(f"{whose} adapts {', '.join(sorted(fused))}, which lora.* cannot express.", _MERGE)

    def settings(self) -> dict[str, Any]:
        """The `lora.*` keys that describe it."""
        config = self.config
        fused = {name.rpartition(".")[2] for name in config.get("target_parameters") or ()}
        self._refuse_unsupported(fused)
        layers = [key.partition(".lora_A")[0] for key in self.tensors if ".lora_A" in key]
        layers = [name for name in layers if not re.search(r"experts(\.base_layer)?$", name)]
        listed = config["target_modules"]
        is_narrowed = config.get("layers_to_transform") not in (None, []) or config.get("exclude_modules")
        lists_its_layers = isinstance(listed, list) and not is_narrowed and not (self._rename.moves or self.towers)
        with_towers = {"model.train_towers": True, "model.media": self.model.media or self.towers}
        return {
            **(with_towers if self.towers else {}),
            "lora.r": config["r"],
            "lora.alpha": float(config["lora_alpha"]),
            **({"lora.experts": True} if fused else {}),
            "lora.rslora": bool(config.get("use_rslora")),
            "lora.dora": bool(config.get("use_dora")),
            "lora.targets": tuple(sorted(self._in_use(listed) if lists_its_layers else layers)),
            "lora.also_train": tuple(
                name for name in self._in_use(config.get("modules_to_save") or ()) if name not in (SCORE, "classifier")
            ),
            "lora.untie_head": self._unties_head(),
        }

    def changes(self) -> dict[str, Any]:
        """What the run that wrote it changed in its base's config, a score head's settings included."""
        if not (file := self.folder / CHANGES_FILE).is_file():
            return {}
        try:
            return dict(json.loads(file.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise Refusal(f"cannot read {file}: {first_line(error)}") from None

    def model_config(self) -> dict[str, Any]:
        changes = self.changes()
        changes |= changes.pop("text_config", {})
        return {name: value for name, value in changes.items() if name not in HEAD_SETTINGS}

    def other_base(self) -> str | None:
        """The model that it was made for, unless that is `model.name` as far as can be told."""
        own, given = str(self.config.get("base_model_name_or_path") or ""), hub.location(self.model.name or "")
        if (noted := self.folder.parent / "base_model.txt").is_file():  # by the run whose result it is
            own = noted.read_text(encoding="utf-8")
        if Path(own, "config.json").is_file() and hub.is_local(given):
            try:
                is_same = len({hub.weights_fingerprint(str(Path(each).absolute()), None) for each in (own, given)}) == 1
            except Refusal:  # its weights are gone
                is_same = False
        else:  # mirrors and downloaded folders keep the model's name
            is_same = Path(own).name.lower() == Path(hub.public_name(given)).name.lower()
        return None if is_same or not own else own

    @torch.no_grad()
    def fill(self, model: nn.Module, slots: list[str]) -> None:
        """Fill the named adapter slots and the whole weights. On the meta device, only shapes are checked."""
        parameters = {without_wrappers(key): each for key, each in model.named_parameters(remove_duplicate=False)}
        parameters |= {key: each for key, each in model.named_parameters() if "lora_" in key}
        by_token = tuple(f"{name}." for name in self._embedding_names)
        values = dict(self.whole_weights)
        for key, value in self.tensors.items():
            if match := _LOW_RANK.fullmatch(key):
                values |= {f"{match[1]}.{slot}.weight": value for slot in slots}
        for key, value in values.items():
            parameter = parameters.get(key)
            if parameter is not None and key in self.whole_weights and key.startswith(by_token):
                value = with_rows(value, len(parameter))  # for model.add_tokens
            if parameter is None or parameter.shape != value.shape:
                raise Refusal(
                    f"the adapter {self.name} was not made for this model: {key} does not fit.", "Check model.name."
                )
            if not parameter.is_meta:
                parameter.data = value
        if empty := [key for key, _ in model.named_parameters() if "lora_" in key and key not in values]:
            raise Refusal(f"the adapter {self.name} has no weights for {empty[0]}.", "Check model.name.")
