"""What a step source asks of whatever generates."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

from launcher.data.media.items import Media
from launcher.plan.schema import SamplingPlan
from launcher.rl.weights import Weights
from launcher.spec.schema import Spec


class Request(NamedTuple):
    """One turn to sample. Requests with the same tokens are computed together until they part."""

    ids: tuple[int, ...]
    max_tokens: int
    seed: tuple[int, ...]
    media: tuple[Media, ...] = ()


class Completion(NamedTuple):
    """What was sampled, with the stop token if it ended in one."""

    ids: list[int]
    logprobs: list[float]
    """Of the distribution that each was drawn from: the whole vocabulary, at the temperature."""


@dataclass(frozen=True)
class Setup:
    """What an engine is made from."""

    spec: Spec
    plan: SamplingPlan
    weights: Weights
    stop_ids: list[int]
    heartbeat: Callable[[], None]


class Engine(ABC):
    """Samples on this rank's device, from the policy as it is at that moment.

    There is no top-p or top-k: they would change the distribution, and so bias each ratio.
    """

    def __init__(self, setup: Setup) -> None:
        self.setup, self.temperature = setup, setup.spec.get("rl.temperature")

    @abstractmethod
    def awake(self) -> AbstractContextManager[None]:
        """Takes the policy's weights and the cache's memory, and gives that back at the end. Every rank enters it."""

    @abstractmethod
    def generate(self, requests: list[Request]) -> list[Completion]:
        """While it is awake. It does not wait for any other rank."""

    def close(self) -> None:  # noqa: B027
        """At the end of the run."""
