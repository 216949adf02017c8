"""Greedy answers to the held-out prompts, from the model as it is placed. The ranks share the prompts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from launcher.data.batch import collate
from launcher.data.examples import Tokens
from launcher.kernels.mixers import find_mixers
from launcher.models.tokenizer import load_tokenizer, stop_tokens
from launcher.spec.schema import Spec
from launcher.tasks.causal_lm.task import CausalLM
from launcher.tasks.inputs import prepare_data
from launcher.tasks.protocol import Task

if TYPE_CHECKING:
    from launcher.train.strategies.base import Strategy

_MOST_AT_ONCE = 32


def _batches(lengths: list[int], budget: int, most: int) -> Iterator[list[int]]:
    """Longest first, so that little is padding."""
    waiting = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    while waiting:
        count = max(1, min(most, budget // lengths[waiting[0]]))
        yield waiting[:count]
        waiting = waiting[count:]


def _left_padded(prompts: list[Tokens], task: CausalLM, pad: int) -> dict[str, Any]:
    """The model's inputs. Any idle sequence comes last."""
    inputs = (task.media.collator(prompts) if task.media else collate(prompts, packed=False))["inputs"]
    is_real = inputs["attention_mask"].bool()
    by_token = ["input_ids", "attention_mask", *(name for name in inputs if name.endswith("token_type_ids"))]
    for name in by_token:
        empty = torch.full_like(inputs[name], pad if name == "input_ids" else 0)
        inputs[name] = empty.masked_scatter(is_real.flip(1), inputs[name][is_real])
    return inputs


def _generate(options: dict[str, Any], model: Any, inputs: dict[str, Any]) -> Tensor:
    found: Tensor = model.policy.generate(**inputs, **options)
    return found[:, inputs["input_ids"].shape[1] :]


def _to_answer(task: Task, spec: Spec, stops: list[int]) -> list[Tokens]:
    """The examples that have a prompt and a whole response, with only responses marked."""
    sequences = list[Tokens](example.sequences[0] for example in task.examples("eval"))
    if spec.data.train_on == "all":  # every token is marked. The same tokens under `last` show where the response is
        marked: dict[bytes, Tokens | None] = dict.fromkeys(each.ids.tobytes() for each in sequences)
        for cache in prepare_data(spec.replace({"data.train_on": "last"})).corpus.eval.caches:
            found = (cache[index].sequences[0] for index in range(len(cache)))
            marked |= {key: each for each in found if (key := each.ids.tobytes()) in marked}
        sequences = list(filter(None, (marked[each.ids.tobytes()] for each in sequences)))

    def is_cut(sequence: Tokens) -> bool:
        return len(sequence.ids) == spec.data.max_length and sequence.ids[-1] not in stops

    def is_plain_text(sequence: Tokens) -> bool:
        return bool(sequence.loss_mask[1:].all())

    return [each for each in sequences if not is_cut(each) and not is_plain_text(each)]


def answers(task: CausalLM, strategy: Strategy, heartbeat: Callable[[], None]) -> list[dict[str, str]]:
    """Each example's `prompt`, its `expected` last response, and the model's `answer`."""
    spec, group, root = strategy.plan.spec, strategy.group, strategy.root
    tokenizer = load_tokenizer(spec.model)
    stops = tokenizer.convert_tokens_to_ids(stop_tokens(spec.model, tokenizer))
    if not (sequences := _to_answer(task, spec, stops)):
        return []
    ends = [each.response_start for each in sequences]
    prompts = [
        each._replace(ids=each.ids[:end], loss_mask=each.loss_mask[:end])
        for each, end in zip(sequences, ends, strict=True)
    ]
    options = {"max_new_tokens": spec.eval.max_tokens, "do_sample": False, "num_beams": 1, "repetition_penalty": 1.0}
    options |= {"eos_token_id": stops, "pad_token_id": tokenizer.eos_token_id, "use_cache": True}
    options |= {"synced_gpus": strategy.mesh.shard > 1}
    # Recurrent layers would take padding in.
    most = 1 if find_mixers(root.model.policy) else min(_MOST_AT_ONCE, -(-len(prompts) // group.size))
    # No activations are kept, but a tower needs what it does in training.
    budget = min(rank.micro_batch_tokens for rank in strategy.plan.ranks) * (1 if task.media else 4)
    batches = list(_batches([len(each.ids) + spec.eval.max_tokens for each in prompts], budget, most))
    batches += batches[-1:] * (-len(batches) % group.size)  # sharded ranks must keep in step

    said: dict[int, str] = {}
    with strategy.computing(partial(_generate, options)) as generate:
        for batch in batches[group.rank :: group.size]:
            found = generate(_left_padded([prompts[index] for index in batch], task, tokenizer.eos_token_id)).tolist()
            for index, ids in zip(batch, found[: len(batch)], strict=True):
                end = next((at for at, token in enumerate(ids) if token in stops), len(ids))
                said[index] = tokenizer.decode(ids[:end], skip_special_tokens=True)
            heartbeat()
    said = {index: text for part in group.gather(said) for index, text in part.items()}

    def text(ids: Any) -> str:
        return str(tokenizer.decode(ids, skip_special_tokens=True))

    return [
        {
            "prompt": text(prompts[index].without_media().ids.tolist()),
            "expected": text([token for token in each.ids[each.response_start :].tolist() if token not in stops]),
            "answer": said[index],
        }
        for index, each in enumerate(sequences)
    ]
