"""Greedy answers to the held-out prompts, from the model as it is placed. The ranks share the prompts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from launcher.data.examples import Tokens
from launcher.kernels.mixers import find_mixers
from launcher.models.tokenizer import load_tokenizer, stop_tokens
from launcher.spec.schema import Spec
from launcher.tasks.causal_lm.inputs import prepare_data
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


def _generate(options: dict[str, Any], model: Any, prompts: list[list[int]]) -> dict[str, Tensor]:
    """It takes the place of the loss, so that sharded weights are gathered as in any pass."""
    width, pad, device = max(map(len, prompts)), options["pad_token_id"], options["device"]
    ids = torch.tensor([[pad] * (width - len(each)) + each for each in prompts], device=device)
    mask = torch.tensor([[0] * (width - len(each)) + [1] * len(each) for each in prompts], device=device)
    settings = {name: value for name, value in options.items() if name != "device"}
    found = model.policy.generate(input_ids=ids, attention_mask=mask, **settings)
    return {"loss": ids.new_zeros(()), "ids": found[:, width:]}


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


def answers(task: Task, strategy: Strategy, heartbeat: Callable[[], None]) -> list[dict[str, str]]:
    """Each example's `prompt`, its `expected` last response, and the model's `answer`."""
    spec, group, root = strategy.plan.spec, strategy.group, strategy.root
    tokenizer = load_tokenizer(spec.model)
    stops = tokenizer.convert_tokens_to_ids(stop_tokens(spec.model, tokenizer))
    if not (sequences := _to_answer(task, spec, stops)):
        return []
    prompts = [each.ids[: each.response_start].tolist() for each in sequences]
    options = {"max_new_tokens": spec.eval.max_tokens, "do_sample": False, "num_beams": 1, "repetition_penalty": 1.0}
    options |= {"eos_token_id": stops, "pad_token_id": tokenizer.eos_token_id, "use_cache": True}
    options |= {"synced_gpus": strategy.mesh.shard > 1, "device": group.device.torch}  # type: ignore[dict-item]
    # Recurrent layers would take padding in.
    most = 1 if find_mixers(root.model.policy) else min(_MOST_AT_ONCE, -(-len(prompts) // group.size))
    budget = min(rank.micro_batch_tokens for rank in strategy.plan.ranks) * 4  # no activations are kept
    batches = list(_batches([len(each) + spec.eval.max_tokens for each in prompts], budget, most))
    batches += batches[-1:] * (-len(batches) % group.size)  # sharded ranks must keep in step

    said, loss, root.loss = dict[int, str](), root.loss, partial(_generate, options)
    strategy.module.eval()
    for batch in batches[group.rank :: group.size]:
        found = strategy.evaluate([prompts[index] for index in batch])["ids"].tolist()
        for index, ids in zip(batch, found, strict=True):
            end = next((at for at, token in enumerate(ids) if token in stops), len(ids))
            said[index] = tokenizer.decode(ids[:end], skip_special_tokens=True)
        heartbeat()
    strategy.end_evaluation()
    root.loss, said = loss, {index: text for part in group.gather(said) for index, text in part.items()}

    def text(ids: Any) -> str:
        return str(tokenizer.decode(ids, skip_special_tokens=True))

    return [
        {
            "prompt": text(prompts[index]),
            "expected": text([token for token in each.ids[each.response_start :].tolist() if token not in stops]),
            "answer": said[index],
        }
        for index, each in enumerate(sequences)
    ]
