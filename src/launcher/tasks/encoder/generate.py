"""Text from a sequence-to-sequence model: for `launch sample`, and for `eval.score`."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from launcher.data.examples import Example
from launcher.plan.schema import Plan
from launcher.results.inputs import Inputs
from launcher.run.folder import RunFolder
from launcher.tasks.encoder.export import trained_model
from launcher.tasks.encoder.task import EncoderTask

if TYPE_CHECKING:
    from launcher.train.strategies.base import Strategy

_AT_ONCE = 16


def generate(
    folder: RunFolder, plan: Plan, checkpoint: Path | None, prompts: list[str], tokens: int, temperature: float
) -> list[str]:
    model, tokenizer = trained_model(plan, checkpoint).policy, Inputs(plan.spec, folder.inputs).tokenizer
    fits = torch.cuda.is_available() and torch.cuda.mem_get_info()[0] > 5 * plan.model.parameters
    model.to("cuda" if fits else "cpu")
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    texts = []
    for prompt in prompts:
        inputs = tokenizer(prompt, truncation=True, max_length=plan.spec.data.max_length, return_tensors="pt")
        asked = {name: inputs[name].to(model.device) for name in ("input_ids", "attention_mask")}
        texts.append(
            tokenizer.decode(model.generate(**asked, max_new_tokens=tokens, **sampling)[0], skip_special_tokens=True)
        )
    return texts


def answers(task: EncoderTask, strategy: Strategy, heartbeat: Callable[[], None]) -> list[dict[str, str]]:
    """Greedy ones to the held-out prompts. The ranks share them, and all run equally many batches."""
    group, examples = strategy.group, [Example(each.sequences[:1]) for each in task.examples("eval")]
    options = {"max_new_tokens": task.spec.eval.max_tokens, "do_sample": False, "num_beams": 1}
    options["synced_gpus"] = strategy.mesh.shard > 1

    def write(model: Any, batch: Any) -> Tensor:
        written: Tensor = model.policy.generate(
            batch["inputs"]["input_ids"], attention_mask=batch["inputs"]["attention_mask"], **options
        )
        return written

    def text(ids: Any) -> str:
        return str(task.tokenizer.decode(ids.tolist(), skip_special_tokens=True))

    starts, said = list(range(0, len(examples), _AT_ONCE)), dict[int, str]()
    starts += starts[-1:] * (-len(starts) % group.size)
    with strategy.computing(write) as run:
        for start in starts[group.rank :: group.size]:
            said |= dict(enumerate(map(text, run(task.collate(examples[start : start + _AT_ONCE]))), start))
            heartbeat()
    said = {index: each for part in group.gather(said) for index, each in part.items()}
    sequences = (each.sequences[0] for each in examples)
    return [
        {"prompt": text(each.ids[~each.loss_mask]), "expected": text(each.ids[each.loss_mask]), "answer": said[index]}
        for index, each in enumerate(sequences)
    ]
