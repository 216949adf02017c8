"""`python -m launcher.results.stock FOLDER`: runs the `Trial` that is in the folder, and leaves its `Verdict` there.

A gap within the arithmetic's own resolution passes at once. Models differ a lot in how far rounding moves their
outputs, so for a larger one that is measured: the model runs again with every layer's output disturbed by a rounding
error. The gap may be a few times what that causes.
"""

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from launcher.data.media.samples import processor_inputs
from launcher.errors import first_line
from launcher.hardware.host import usable_cores
from launcher.models.classifiers import SCORE
from launcher.models.vocabulary import with_rows
from launcher.noise import quiet_libraries
from launcher.results.frugal import frugal_loading, frugal_passes
from launcher.results.proof import Trial, Verdict
from launcher.results.tokenizer_files import behaviour

_LEAST_TOLERANCE = 1e-3
_MARGIN = 4


def _as_the_run_starts(model: Any, trial: Trial) -> None:
    """What a run adds to its starting point would otherwise be random here."""
    for name, module in model.named_modules() if trial.new_head else ():
        if SCORE in name.split(".") and isinstance(module, nn.Linear):
            module.weight = nn.Parameter(torch.tensor(trial.new_head, dtype=module.weight.dtype))
    layers = filter(None, (model.get_input_embeddings(), model.get_output_embeddings())) if trial.rows else ()
    for module in (inner for layer in layers for name, inner in layer.named_modules() if "lora_" not in name):
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(with_rows(weight.detach(), max(trial.rows or 0, len(weight)))))


@torch.no_grad()
def _outputs(model: Any, inputs: dict[str, Any], count: int) -> Tensor:
    """For the last `count` tokens."""
    ids, logits = inputs["input_ids"][:, -count - 1 :], model(**inputs, use_cache=False).logits
    if logits.ndim == 2:  # a score head's
        scores: Tensor = logits.float()
        return scores
    rows = zip(logits[:, -count - 1 : -1], ids[:, 1:, None], strict=True)
    return torch.stack([row.log_softmax(dim=-1, dtype=torch.float32).gather(1, targets)[:, 0] for row, targets in rows])


@contextmanager
def _disturbed(model: nn.Module, bits: int) -> Iterator[None]:
    def disturbed(module: nn.Module, inputs: Any, output: Any) -> Any:
        if not isinstance(output, Tensor) or not output.is_floating_point():
            return output
        return (output * torch.empty(output.shape).uniform_(1 - 2**-bits, 1 + 2**-bits)).to(output.dtype)

    torch.manual_seed(0)
    with ExitStack() as hooks:
        for module in model.modules():
            if next(module.parameters(recurse=False), None) is not None:
                hooks.enter_context(module.register_forward_hook(disturbed))
        yield


def _text_fault(loaded: dict[str, Any], trial: Trial) -> str | None:
    found = behaviour(loaded["tokenizer"]) if trial.tokenizer else {}
    if odd := [name for name, value in (trial.tokenizer or {}).items() if found[name] != value]:
        return f"its tokenizer differs from the run's in its {odd[0]}"
    if trial.stop_token is not None:
        stops = loaded["model"].generation_config.eos_token_id
        if trial.stop_token not in (stops if isinstance(stops, list) else [stops]):
            return "it would not stop at the end token that it was trained with"
    return None


def _failure(error: Exception) -> str:
    return f"it fails with {type(error).__name__}: {first_line(error).rstrip('.')}"


def _of_one_pair(loaded: dict[str, Any], first: str, second: str, asked: dict[str, Any]) -> Tensor:
    model, tokenizer = loaded["model"], loaded.get("tokenizer")
    if asked["outputs"] == "embeddings":
        model.max_seq_length = asked["max_length"]
        query, document = (
            encode(text, convert_to_tensor=True)
            for encode, text in ((model.encode_query, first), (model.encode_document, second))
        )
        vectors = nn.functional.normalize(torch.stack([query, document]).float(), dim=1)
        return vectors.flatten() * vectors.shape[1] ** 0.5  # so that a value is about 1, however many there are
    assert tokenizer
    if asked["outputs"] == "scores":
        inputs = tokenizer(first, second, truncation=True, max_length=asked["max_length"], return_tensors="pt")
        scores: Tensor = model(**inputs).logits[0].float()
        return scores
    inputs = tokenizer(first, text_target=second, return_tensors="pt")
    logprobs: Tensor = model(**inputs).logits[0].log_softmax(dim=1, dtype=torch.float32)
    return logprobs.gather(1, inputs["labels"].T)[:, 0]


@torch.no_grad()
def _outputs_of_texts(loaded: dict[str, Any], asked: dict[str, Any]) -> Tensor:
    """All in one row. The result's own tokenizer reads the texts."""
    return torch.cat([_of_one_pair(loaded, first, second, asked) for first, second in asked["texts"]])[None]


def _compare(model: Any, inputs: dict[str, Any], values: list[list[float]], bits: int) -> Verdict:
    return _compare_with(partial(_outputs, model, inputs, len(values[0])), model, values, bits)


def _compare_with(run: Callable[[], Tensor], model: Any, values: list[list[float]], bits: int) -> Verdict:
    wanted, found = torch.tensor(values), run()
    if found.shape != wanted.shape:
        return Verdict(fault=f"it gives {found.shape[1]} outputs, and the run's model {wanted.shape[1]}")
    gap, tolerance = float((found - wanted).abs().mean()), max(_LEAST_TOLERANCE, _MARGIN * 2**-bits)
    if gap > tolerance:
        with _disturbed(model, bits):
            tolerance += _MARGIN * float((run() - found).abs().mean())
    if gap <= tolerance:
        return Verdict(gap=gap)
    return Verdict(fault=f"its outputs are {gap:.2g} from the run's on average, and rounding explains {tolerance:.2g}")


def _judge(trial: Trial, scratch: Path) -> Verdict:
    loaded: dict[str, Any] = {}
    try:
        with frugal_loading(trial.ram_bytes, scratch):
            exec(trial.code, loaded)
    except Exception as error:  # whatever the libraries raise is the finding
        return Verdict(fault=_failure(error), loads=False)
    if (fault := _text_fault(loaded, trial)) or not trial.outputs:
        return Verdict(fault=fault)
    model, bits = loaded["model"], min(trial.bits, trial.outputs.bits)
    if asked := trial.outputs.of_texts:
        with frugal_passes(model):
            return _compare_with(partial(_outputs_of_texts, loaded, asked), model, trial.outputs.values, bits)
    _as_the_run_starts(model, trial)
    ids, with_media = torch.tensor(trial.outputs.ids), trial.outputs.with_media
    with frugal_passes(model):
        verdict = _compare(
            model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, trial.outputs.values, bits
        )
        if verdict.fault or not with_media or "processor" not in loaded:
            return verdict
        processor, what = loaded["processor"], " and ".join(with_media["kinds"])
        if processor.chat_template != loaded["tokenizer"].chat_template:
            return Verdict(fault="its processor has another chat template than the run's")
        inputs = processor_inputs(processor, with_media["kinds"], with_media["text"])
        if inputs["input_ids"][0].tolist() != with_media["ids"]:
            return Verdict(fault=f"its processor gives other tokens for {what} than the run's did")
        second = _compare(model, inputs, [with_media["values"]], bits)
    if second.fault:
        return Verdict(fault=f"with {what}, {second.fault}")
    return Verdict(gap=max(verdict.gap or 0, second.gap or 0))


def verdict_on(trial: Trial, scratch: Path) -> Verdict:
    try:
        with chdir(trial.folder):
            return _judge(trial, scratch)
    except Exception as error:
        return Verdict(fault=_failure(error))


def main(scratch: Path) -> None:
    quiet_libraries()
    warnings.simplefilter("ignore")
    torch.set_num_threads(usable_cores())
    verdict = verdict_on(Trial.model_validate_json((scratch / "trial.json").read_bytes()), scratch)
    (scratch / "verdict.json").write_text(verdict.model_dump_json(), encoding="utf-8")
    os._exit(0)  # tearing down a large model takes time


if __name__ == "__main__":
    main(Path(sys.argv[1]))
