"""What runs in vLLM's own environment, where the launcher is not installed. `engines/vllm.py` calls it."""

import time
from collections.abc import Callable, Iterator
from typing import Any

_SIGN_OF_LIFE_EVERY = 1.0


def _refresh_heads(model: Any) -> None:
    """A tied head gets no weight of its own, so a reload leaves any packed copy that its kernel keeps as it was."""
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    for layer in model.modules():
        if isinstance(layer, ParallelLMHead):
            layer.quant_method.process_weights_after_loading(layer)


class Served:
    """One engine, in this process. It is asleep between `sleep` and the next `wake_with_…`."""

    def __init__(self, say_doing: Callable[[str], None], items: Callable[[], Iterator[bytes]]) -> None:
        self.say_doing, self.items = say_doing, items
        self.adapter: Any = None
        self.requests = 0

    def start(self, options: dict[str, Any]) -> None:
        self.say_doing("vLLM, as it started,")
        from vllm import LLM

        self.sleeps, self.keeps_base = options.get("enable_sleep_mode", False), options.get("enable_lora", False)
        self.llm = LLM(
            **options,
            skip_tokenizer_init=True,  # it gets and gives token ids
            generation_config="vllm",  # and not the model's own top-k
            logprobs_mode="processed_logprobs",  # at the temperature
            enable_prefix_caching=True,
            disable_log_stats=True,
        )
        self.sleep()

    def sleep(self) -> None:
        self.say_doing("vLLM, as it went to sleep,")
        if self.sleeps:
            self.llm.sleep(level=1 if self.keeps_base else 2)  # at 2, the weights are dropped and not kept in RAM

    def _wake(self, part: str) -> None:
        self.say_doing(f"vLLM, as it took its {part},")
        if self.sleeps:
            self.llm.wake_up(tags=[part])

    def wake_with_adapter(self, folder: str) -> None:
        """Under a new number, so that nothing which was kept of the last adapter can serve for it."""
        from vllm.lora.request import LoRARequest

        self._wake("weights")
        number = self.adapter.lora_int_id if self.adapter else 0
        if number:
            self.llm.llm_engine.remove_lora(number)
        self.adapter = LoRARequest(f"policy-{number + 1}", number + 1, folder)

    def _weights(self) -> Iterator[tuple[str, Any]]:
        from safetensors.torch import load

        for block in self.items():
            yield from load(block).items()

    def wake_with_weights(self) -> None:
        self._wake("weights")
        self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": self._weights()})
        self.llm.apply_model(_refresh_heads)

    def open_cache(self) -> None:
        self._wake("kv_cache")
        if not self.llm.reset_prefix_cache():  # its keys and values are of the last weights
            raise RuntimeError("it would not forget its cached prompts")

    def generate(
        self, asked: list[tuple[list[int], int, int]], temperature: float, stop_ids: list[int]
    ) -> list[tuple[list[int], list[float]]]:
        """From each request's tokens, limit and seed to the sampled tokens and their log-probabilities."""
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        engine, names = self.llm.llm_engine, []
        shared = {"temperature": temperature, "stop_token_ids": stop_ids, "ignore_eos": True, "logprobs": 0}
        shared |= {"detokenize": False, "output_kind": RequestOutputKind.FINAL_ONLY}
        self.say_doing("vLLM, as it sampled,")
        for ids, max_tokens, seed in asked:
            self.requests += 1
            names.append(str(self.requests))
            settings = SamplingParams(max_tokens=max_tokens, seed=seed, **shared)
            engine.add_request(names[-1], {"prompt_token_ids": ids}, settings, lora_request=self.adapter)
        outputs, told = dict[str, Any](), time.monotonic()
        while engine.has_unfinished_requests():
            outputs |= {each.request_id: each.outputs[0] for each in engine.step() if each.finished}
            if time.monotonic() - told > _SIGN_OF_LIFE_EVERY:
                self.say_doing("vLLM, as it sampled,")
                told = time.monotonic()
        return [
            (list(each.token_ids), [at[token].logprob for token, at in zip(each.token_ids, each.logprobs, strict=True)])
            for each in (outputs[name] for name in names)
        ]
