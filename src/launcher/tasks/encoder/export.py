"""An encoder's result: a whole model with any adapters merged, written and then proved."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from launcher.data.examples import Example
from launcher.data.plain_encoder import PlainEncoder
from launcher.hardware.host import free_ram
from launcher.models.heads import head_of
from launcher.models.loading.place import DTYPES
from launcher.plan.schema import Plan
from launcher.results.card import UNPROVED, Loading
from launcher.results.inputs import Inputs, copy_files
from launcher.results.merging import fill_from, merge_adapters, not_handed_over
from launcher.results.outputs import Outputs, recorded_outputs
from launcher.results.proof import SIGNIFICANT_BITS, Trial, prove, significant_bits
from launcher.results.rounding import stochastically_rounded
from launcher.results.tokenizer_files import write_tokenizer
from launcher.run.folder import RunFolder
from launcher.spec.schema import Spec
from launcher.tasks.encoder import stock
from launcher.tasks.encoder.model import EncoderModel, build, lay_out
from launcher.tasks.encoder.sentence_files import write_sentence_files
from launcher.tasks.encoder.task import EncoderTask
from launcher.tasks.inputs import find_corpus
from launcher.tasks.seeds import seed_everything

if TYPE_CHECKING:
    from launcher.train.strategies.base import Strategy

_PAIRS = (("Where is the key?", "Under the blue mat."), ("Naïve café, 12 cups", "No."), ("Rain", "It fell all night."))
_CARRIED = re.compile(r"(LICEN[CS]E|NOTICE|USE_POLICY).*|.*\.py")


def record_outputs(task: EncoderTask, strategy: Strategy) -> Outputs:
    """On made-up texts, one at a time and on every rank alike."""
    spec, head = task.spec, head_of(task.spec)
    # A target has to stay whole here, and the stock tokenizer is given no limit for it.
    encoder = PlainEncoder(task.tokenizer, spec.replace({"data.max_length": 2**12}) if head.predicts_tokens else spec)
    if head.predicts_tokens:
        examples = [Example((encoder.answered(*pair),)) for pair in _PAIRS]
    elif stock.embeds(spec):
        examples = [
            Example((encoder.embedded(text, is_query=not at),)) for pair in _PAIRS for at, text in enumerate(pair)
        ]
    else:
        examples = [encoder.scored([pair], {}) for pair in _PAIRS]
    with strategy.computing(head.outputs) as run:
        parts: list[Tensor] = [run(lay_out([each], task.pad, head.predicts_tokens)).flatten() for each in examples]
    values = torch.cat(parts) * (len(parts[0]) ** 0.5 if stock.embeds(spec) else 1)
    asked = {"texts": _PAIRS, "outputs": head.output_name, "max_length": spec.data.max_length}
    return Outputs([], [values.tolist()], significant_bits(strategy.plan), of_texts=asked)


def trained_model(plan: Plan, checkpoint: Path | None) -> EncoderModel:
    """In fp32, with any adapters merged."""
    spec = plan.spec
    seed_everything(spec.train.seed)
    classes = (plan.data or find_corpus(plan)).classes if head_of(spec).auto_class else ()
    model = build(spec, classes, weights=True, as_result=True).float()
    if checkpoint:
        fill_from(checkpoint, model, spec.method, plan.precision)
    merge_adapters(model)
    return model.float().eval()


def _code(spec: Spec) -> str:
    path, trust = (
        'path = "."  # this folder, or its name on the hub',
        ", trust_remote_code=True" * spec.model.trust_remote_code,
    )
    if stock.embeds(spec):
        return (
            f"from sentence_transformers import SentenceTransformer\n\n{path}\nmodel = SentenceTransformer(path{trust})"
        )
    kind = stock.auto_class(spec).__name__
    loading = f"tokenizer = AutoTokenizer.from_pretrained(path{trust})\nmodel = {kind}.from_pretrained(path{trust})"
    return f"from transformers import {kind}, AutoTokenizer\n\n{path}\n{loading}"


def export(folder: RunFolder, plan: Plan, checkpoint: Path, target: Path, dtype: str | None, proof: bool) -> Loading:
    """A base that is stored in fp32, as most encoders are, stays in that by default."""
    spec, inputs, model = plan.spec, Inputs(plan.spec, folder.inputs), trained_model(plan, checkpoint)
    precision = dtype or ("fp32" if stock.base_config(spec).dtype in (None, torch.float32) else plan.precision)
    for weight in model.parameters():
        weight.data = stochastically_rounded(weight.data.contiguous(), DTYPES[precision])
    copy_files({name: file for name, file in inputs.files.items() if _CARRIED.fullmatch(name)}, target)
    model.policy.save_pretrained(target)
    write_tokenizer(inputs, target)
    if stock.embeds(spec):
        write_sentence_files(model, inputs.tokenizer, spec.data.max_length, target)
    del model  # the proof loads its own
    if not proof:
        return Loading(_code(spec), UNPROVED)
    outputs: Any = recorded_outputs(checkpoint)
    trial = Trial(folder=target, outputs=outputs, bits=SIGNIFICANT_BITS[precision], ram_bytes=free_ram() // 2)
    if (verdict := prove(trial, [_code(spec)], target.with_name(".proof"))).fault:
        raise not_handed_over(verdict.fault)
    head = head_of(spec)
    return Loading(
        verdict.code,
        f"Loaded in {head.library} as its card says, it gives the run's own {head.output_name} on "
        f"{len(_PAIRS)} made-up pairs of texts (mean gap {verdict.gap:.1g}).",
    )
