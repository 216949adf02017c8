"""The lines of Python that load a result in stock libraries. The card shows them, and the proof runs them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import nn

from launcher.models.classifiers import generic_bases
from launcher.models.experts import fused_experts
from launcher.models.loading.load import auto_class
from launcher.models.loading.prequantized import stored_method
from launcher.models.quantize import MOST_ELEMENTS, is_transposed
from launcher.results.adapter import base_changes
from launcher.results.blueprint import Blueprint

_PATH = 'path = "."  # this folder, or its name on the hub'
_DEQUANTIZING = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}
_BITSANDBYTES = "bitsandbytes"
_ROUNDING = {
    "qlora": ['return bnb.dequantize_4bit(*bnb.quantize_4bit(matrix, quant_type="nf4", compress_statistics=True))'],
    "lora_int8": [
        "codes, scales, _ = bnb.int8_vectorwise_quant(matrix.half())",
        "return (codes * scales[:, None] / 127).to(matrix.dtype)",
    ],
}


@dataclass
class _Script:
    """Lines, and the names that they need from each library."""

    lines: list[str]
    imports: dict[str, set[str]] = field(default_factory=dict)

    def use(self, library: str, name: str = "") -> str:
        self.imports.setdefault(library, set()).update(filter(None, [name]))
        return name or library

    def __str__(self) -> str:
        plain = [f"import {library}" for library, names in sorted(self.imports.items()) if not names]
        named = [
            f"from {each} import {', '.join(sorted(names))}" for each, names in sorted(self.imports.items()) if names
        ]
        return "\n".join([*plain, *named, "", *self.lines])


def _call(function: str, arguments: list[str]) -> str:
    line = f"{function}({', '.join(arguments)})"
    if len(line) <= 100 and "\n" not in line:
        return line
    return "\n    ".join([f"{function}(", *(each.replace("\n", "\n    ") + "," for each in arguments)]) + "\n)"


def _load_model(script: _Script, blueprint: Blueprint, source: str, options: list[str], eager: bool) -> None:
    kind = blueprint.head.auto_class or auto_class(blueprint.config, blueprint.whole).__name__
    if not blueprint.head.predicts_tokens and generic_bases(blueprint.base):
        bases = ", ".join(script.use(each.__module__, each.__name__) for each in generic_bases(blueprint.base) or ())
        kind = type(blueprint.stock()).__name__
        script.lines += [
            "",
            f"class {kind}({bases}):",
            '    """transformers has no classifier of its own for this model."""',
            "",
        ]
    else:
        script.use("transformers", kind)
    trust = ["trust_remote_code=True"] if blueprint.trusted else []
    # The default attention leaves a soft cap out.
    is_capped = getattr(blueprint.config.get_text_config(), "attn_logit_softcapping", None)
    options = [*options, *trust, *(['attn_implementation="eager"'] if is_capped or eager else [])]
    options += ['experts_implementation="eager"'] if eager and fused_experts(blueprint.base) else []
    script.lines.append(_call(f"model = {kind}.from_pretrained", [source, *options]))


def _load_tokenizer(script: _Script, blueprint: Blueprint) -> None:
    trust = ", trust_remote_code=True" if blueprint.trusted else ""
    script.lines.append(f"tokenizer = {script.use('transformers', 'AutoTokenizer')}.from_pretrained(path{trust})")
    if blueprint.spec.model.media:
        script.lines.append(f"processor = {script.use('transformers', 'AutoProcessor')}.from_pretrained(path{trust})")


def whole_model_code(blueprint: Blueprint) -> Iterator[str]:
    """The usual way, and then one for the architectures whose default kernels fail or give other values."""
    for eager in (False, True):
        script = _Script([_PATH])
        _load_tokenizer(script, blueprint)
        _load_model(script, blueprint, "path", [], eager)
        yield str(script)


def has_stock_loader(blueprint: Blueprint) -> bool:
    """The other formats of FP8 need a GPU, or a library that we do not install."""
    return stored_method(blueprint.own_config) in (None, _BITSANDBYTES, *_DEQUANTIZING)


def _pattern(names: list[str], others: list[str]) -> str:
    """A short regular expression for these names and none of the others."""
    for spell in (lambda name: re.sub(r"(?<=\.)\d+(?=\\\.)", r"\\d+", re.escape(name)), re.escape):
        pattern = "|".join(dict.fromkeys(map(spell, names)))
        if not any(re.fullmatch(pattern, name) for name in others):
            break
    return pattern


@dataclass(frozen=True)
class AdapterCode:
    """Puts an adapter on the base as training held it. `base` and `path` are the lines that set those names."""

    blueprint: Blueprint
    dtype: torch.dtype
    rows: int | None
    """Of the embeddings, where the adapter's differ from the base's."""
    base: str
    path: str = _PATH
    is_result: bool = True
    """Otherwise it is what a run starts from, which may lack a tokenizer, or be a classifier with no adapter."""

    def alternatives(self) -> Iterator[str]:
        """The usual way first. Some architectures cannot run on bitsandbytes' layers, and get their values instead."""
        packed = bool(self.blueprint.quantized) and not stored_method(self.blueprint.own_config)
        yield self._code(packed, eager=False)
        yield self._code(packed, eager=True)
        if packed:
            yield self._code(packed=False, eager=True)

    def _packed_names(self) -> set[str]:
        """What transformers quantises of what training did."""
        model = self.blueprint.base
        layers = {name: model.get_submodule(name.rpartition(".")[0]) for name in self.blueprint.quantized}
        return {name for name, layer in layers.items() if type(layer) is nn.Linear or is_transposed(layer)}

    def _quantization(self, script: _Script, packed: set[str]) -> str:
        holders = {name.rsplit(".", depth)[0] for name in packed for depth in range(1, name.count(".") + 1)}
        skipped = [
            name
            for name, module in self.blueprint.stock().named_modules()
            if name and name not in holders and name.rpartition(".")[0] in {"", *holders}
            if any(isinstance(each, nn.Linear) or is_transposed(each) for each in module.modules())
        ]
        options = ["load_in_8bit=True"]
        if self.blueprint.spec.method == "qlora":
            options = ["load_in_4bit=True", 'bnb_4bit_quant_type="nf4"', "bnb_4bit_use_double_quant=True"]
            options.append(f"bnb_4bit_compute_dtype={self.dtype}")
        options.append(f"llm_int8_skip_modules={skipped!r}")
        return _call(f"quantization_config={script.use('transformers', 'BitsAndBytesConfig')}", options)

    def _round(self, script: _Script, names: list[str]) -> None:
        blueprint = self.blueprint
        script.use(_BITSANDBYTES, "functional as bnb")
        script.lines += [
            "",
            "# The adapter was fitted to these weights as bitsandbytes rounds them.",
            "def rounded(matrix):",
        ]
        script.lines += [*(f"    {line}" for line in _ROUNDING[blueprint.spec.method]), ""]
        for transposed in sorted({blueprint.quantized[name] for name in names}):
            own = [name for name in names if blueprint.quantized[name] == transposed]
            pattern = _pattern(own, sorted(dict(blueprint.base.named_parameters()).keys() - set(own)))
            flip = ".mT" if transposed else ""
            script.lines += [
                "for name in [name for name, _ in model.named_parameters()]:",
                f"    if {script.use('re')}.fullmatch({pattern!r}, name):",
                f"        weight = model.get_parameter(name).detach(){flip}",
                f"        parts = weight.split(max(1, {MOST_ELEMENTS} // weight[0].numel()))",
                "        values = torch.cat([rounded(part.flatten(0, -2).contiguous()) for part in parts])",
                '        module, _, leaf = name.rpartition(".")',
                f"        values = torch.nn.Parameter(values.view(weight.shape){flip}.contiguous())",
                "        setattr(model.get_submodule(module), leaf, values)",
            ]
        script.lines.append("")

    def _code(self, packed: bool, eager: bool) -> str:
        blueprint, script = self.blueprint, _Script([self.path, self.base])
        model, stored = blueprint.spec.model, stored_method(blueprint.own_config)
        if self.is_result:
            _load_tokenizer(script, blueprint)
        script.use("torch")
        options = [*([f"revision={model.revision!r}"] if model.revision else []), f"dtype={self.dtype}"]
        packed_names = self._packed_names() if packed else set()
        if packed_names:
            options.append(self._quantization(script, packed_names))
        elif stored in _DEQUANTIZING:
            options.append(f"quantization_config={script.use('transformers', _DEQUANTIZING[stored])}(dequantize=True)")
        options += [f"{name}={value!r}" for name, value in base_changes(blueprint).items()]
        _load_model(script, blueprint, "base", options, eager)
        if stored == _BITSANDBYTES:
            script.lines.append(f"model = model.dequantize({self.dtype})")
        if rounded := [name for name in blueprint.quantized if name not in packed_names]:
            self._round(script, rounded)
        if self.rows:
            script.lines.append(f"model.resize_token_embeddings({self.rows}, mean_resizing=False)")
        if self.is_result and blueprint.head.predicts_tokens:
            stops = script.use("transformers", "GenerationConfig")
            script.lines.append(f"model.generation_config = {stops}.from_pretrained(path)  # where it stops")
        if self.is_result or model.adapter:
            script.lines.append(f"model = {script.use('peft', 'PeftModel')}.from_pretrained(model, path)")
        return str(script)
