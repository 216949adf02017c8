"""The memory and time that sampling takes. `docs/rl.md` explains each term.

Sampling and training take turns on a device. So the key-value cache gets what training's activations have at other
times, and only the weights, gradients and optimizer state are in the way of both.
"""

import math
from dataclasses import dataclass

from launcher.objectives.base import Sampling
from launcher.plan.estimate.rates import Rates
from launcher.plan.layout import Layout
from launcher.plan.skeleton import Unit
from launcher.units import GIB

MOST_AT_ONCE = 256
_PAGE_TOKENS = {"cuda": 256, "cpu": 16}  # the flash kernel needs that many
_PASS_TOKENS = {"builtin": 512, "vllm": 4096}
_LOGIT_COPIES = 3  # in fp32, as a token is drawn
_PASS_ACTIVATIONS = 24  # times the hidden size, for each token of a pass that keeps nothing
_VLLM_IDLE = 2 * GIB  # its own CUDA context and graphs, which stay while it sleeps
VLLM_RAM = 3 * GIB
_VLLM_SECONDS_A_TOKEN = 2e-3  # of the host's time
_INDEX_SECONDS = 1e-7  # transformers lists the place of each cached token in Python, for each pass


@dataclass(frozen=True)
class SamplingLoad:
    """What a recipe asks of an engine, whatever the layout."""

    asked: Sampling
    engine: str
    engine_reason: str
    device_type: str
    longest_prompt: int
    mean_prompt: float
    sharing_fault: str | None
    """Why training cannot compute a prompt once for its group. Sampling always does."""
    policy: list[Unit]
    compute_bytes: int
    width: int
    vocabulary: int
    cache_bytes: int
    """For each token, over all layers."""
    reading_bytes: int
    """What the built-in engine's attention makes of each cached token, in one layer."""
    scores_bytes: int
    """And for each pair of that and a query. Without the flash kernel, there is a mask over the whole cache."""
    sends_adapter: bool
    """Whether vLLM loads the base itself, and gets only an adapter."""
    reward_model_bytes: int

    @property
    def shares_prompts(self) -> bool:
        return self.asked.group_size > 1 and not self.sharing_fault

    @property
    def page_tokens(self) -> int:
        return _PAGE_TOKENS[self.device_type]

    @property
    def pass_tokens(self) -> int:
        return _PASS_TOKENS[self.engine]

    @property
    def tokens_a_row(self) -> float:
        """That a row trains on, if each of its rollouts runs to the limit."""
        prompts = 1 if self.shares_prompts else self.asked.group_size
        return prompts * self.mean_prompt + self.asked.group_size * self.asked.share * self.asked.max_tokens

    @property
    def sixteen_bit_bytes(self) -> int:
        """The policy with nothing quantised."""
        return sum(unit.trained + unit.frozen for unit in self.policy) * self.compute_bytes

    @property
    def idle_bytes(self) -> int:
        """On the device all the time."""
        return self.reward_model_bytes + (_VLLM_IDLE if (self.engine, self.device_type) == ("vllm", "cuda") else 0)

    def rollouts_a_rank(self, prompts: int, ranks: int) -> int:
        return math.ceil(math.ceil(prompts * self.asked.share) / ranks) * self.asked.group_size

    def cache_tokens(self, at_once: int) -> int:
        """For that many rollouts that run to the limit. Each takes whole pages, and one more as it starts."""
        pages = math.ceil((self.longest_prompt + self.asked.max_tokens) / self.page_tokens) + 1
        return at_once * pages * self.page_tokens

    def _stored_bytes(self) -> int:
        return sum(unit.frozen_bytes + unit.trained * self.compute_bytes for unit in self.policy)

    def weights_bytes(self, layout: Layout) -> int:
        """Those that the engine holds beside the trainer's."""
        if self.engine == "vllm":
            return self.sixteen_bit_bytes
        if layout.preset.shards_weights:
            return self._stored_bytes()
        return sum(unit.trained for unit in self.policy) * self.compute_bytes if layout.computes_on_masters else 0

    def parts(self, layout: Layout, at_once: int) -> dict[str, float]:
        """Beside what the trainer holds all the time."""
        tokens, largest = self.cache_tokens(at_once), max(unit.largest for unit in self.policy)
        working = _PASS_ACTIVATIONS * self.width * self.compute_bytes * self.pass_tokens
        if self.engine == "builtin":
            working += tokens * (self.reading_bytes + self.pass_tokens * self.scores_bytes)
        else:  # a block is gathered and merged on its way there
            working += 0 if self.sends_adapter else 4 * largest * self.compute_bytes
        return {
            "sampler": self.weights_bytes(layout) + self.idle_bytes,
            "cache": tokens * self.cache_bytes,
            "activations": working,
            "logits": _LOGIT_COPIES * 4 * self.vocabulary * at_once,
        }

    def seconds(self, rollouts: int, at_once: int, rates: Rates, flops: float, launches: float) -> float:
        """For one rank's rollouts of a step. `flops` is for a token, and `launches` the host's time for a pass."""
        asked, is_builtin = self.asked, self.engine == "builtin"
        rounds = math.ceil(rollouts / at_once)
        batch = rollouts / rounds
        cached = batch * (self.mean_prompt + asked.max_tokens / 2)
        # The built-in engine copies each layer's keys and values out of their pages, and then reads the copies.
        moved = self.sixteen_bit_bytes + cached * self.cache_bytes * (5 if is_builtin else 1)
        host = launches + cached * _INDEX_SECONDS if is_builtin else _VLLM_SECONDS_A_TOKEN
        token = max(moved / rates.memory, batch * flops / rates.flops, host)
        prompts = rollouts / asked.group_size * self.mean_prompt * flops / rates.flops
        sending = 0 if is_builtin or self.sends_adapter else 4 * self.sixteen_bit_bytes / rates.host_link
        return rounds * asked.max_tokens * token + prompts + sending
