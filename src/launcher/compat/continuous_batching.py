"""The inside of transformers' continuous batching. It can go when a request takes a seed and a number of samples."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

Choose = Callable[[list[str], list[int], Tensor], Tensor]
"""From the ids of requests, their lengths so far and their logits, to their next tokens."""


def choose_tokens_with(manager: Any, choose: Choose) -> None:
    """Before a greedy manager first runs. It replaces whatever logits processors that has."""
    from transformers import LogitsProcessorList
    from transformers.generation.continuous_batching import cb_logits_processors as processors

    class Chooser(processors.ContinuousBatchingLogitsProcessor):
        def __init__(self) -> None:
            self.supported_kwargs, self.ignored_kwargs = dict[str, type](), ()

        def fill_defaults(self, int32_tensor: Tensor) -> None:
            int32_tensor.zero_()

        def prepare_tensor_args(self, requests_with_new_token: list[Any]) -> Tensor:
            states = [each.state for each in requests_with_new_token]
            self.names, self.lengths = [each.request_id for each in states], [each.position_offset for each in states]
            return torch.zeros(len(states), dtype=torch.int32)

        def __call__(self, scores: Tensor, tensor_arg: Tensor) -> Tensor:
            if self.names:  # the rows after theirs are of requests that are still reading their prompts
                own = scores[: len(self.names)]
                own.scatter_(1, choose(self.names, self.lengths, own)[:, None], torch.inf)
            return scores

    manager.logit_processor = processors.ContinuousBatchingLogitsProcessorList(LogitsProcessorList([Chooser()]))
    manager.logit_processor.tensors_required = 1


def add_forked(manager: Any, ids: list[int], max_tokens: int, count: int) -> list[str]:
    """Adds requests that read their prompt once, and returns their ids."""
    manager.num_return_sequences = count
    name = manager.add_request(ids, max_new_tokens=max_tokens)
    return [name, *(f"{name}__child#{number}" for number in range(count - 1))]


@torch.no_grad()
def run_all(manager: Any) -> Iterator[Any]:
    """Gives the result of each added request, without the manager's own thread.

    With that, what shares a pass would depend on timing, an error would arrive as mere text, and on a CPU a second team
    of OpenMP threads would halve the speed.
    """
    processor = manager.batch_processor = manager.batch_processor or manager._get_batch_processor()
    while processor.prepare_next_batch():
        manager._generation_step()
        processor.update_batch()
    while (result := manager.get_result()) is not None:
        yield result
