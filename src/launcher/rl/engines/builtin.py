"""transformers' continuous batching, with draws that depend on nothing but each request's seed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from launcher.compat import continuous_batching
from launcher.rl.drawing import draw
from launcher.rl.engines.base import Completion, Engine, Request


class Builtin(Engine):
    """It runs in the worker, on a copy of the policy that shares whatever weights this rank holds whole."""

    @contextmanager
    def awake(self) -> Iterator[None]:
        from transformers import ContinuousBatchingConfig, GenerationConfig

        plan = self.setup.plan
        batching = ContinuousBatchingConfig(
            page_size=plan.page_tokens,
            num_blocks=plan.cache_tokens // plan.page_tokens,
            max_batch_tokens=plan.pass_tokens,
            max_requests_per_batch=plan.at_once,
            # `_choose` runs in Python, on the results of each pass.
            use_cuda_graph=False,
            use_async_batching=False,
        )
        # A model's own settings, such as its top-k, must have no say.
        greedy = GenerationConfig(do_sample=False, eos_token_id=self.setup.stop_ids)
        self.running: dict[str, tuple[Request, list[float]]] = {}
        with self.setup.weights.whole_model() as model:
            self.manager = model.init_continuous_batching(greedy, batching)
            continuous_batching.choose_tokens_with(self.manager, self._choose)
            try:
                yield
            finally:
                del self.manager  # and with it the cache

    def _choose(self, names: list[str], lengths: list[int], logits: Any) -> Any:
        """A token for each named request, which has that many tokens so far."""
        seeds = [(*self.running[name][0].seed, length) for name, length in zip(names, lengths, strict=True)]
        tokens, logprobs = draw(logits, self.temperature, seeds)
        for name, logprob in zip(names, logprobs.tolist(), strict=True):
            self.running[name][1].append(logprob)
        self.setup.heartbeat()
        return tokens

    def _add(self, requests: list[Request]) -> list[str]:
        alike: dict[tuple[tuple[int, ...], int], list[int]] = {}
        for index, request in enumerate(requests):
            alike.setdefault((request.ids, request.max_tokens), []).append(index)
        names = [""] * len(requests)
        for (ids, max_tokens), indices in alike.items():
            added = continuous_batching.add_forked(self.manager, list(ids), max_tokens, len(indices))
            for index, name in zip(indices, added, strict=True):
                names[index], self.running[name] = name, (requests[index], [])
        return names

    def generate(self, requests: list[Request]) -> list[Completion]:
        names = self._add(requests)
        results = {result.request_id: result for result in continuous_batching.run_all(self.manager)}
        for name in names:
            if name not in results or results[name].error:
                raise RuntimeError(f"continuous batching lost a request: {name in results and results[name].error}")
        return [Completion(results[name].generated_tokens, self.running.pop(name)[1]) for name in names]
