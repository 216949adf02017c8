"""One file for each way to turn a step's prompts into examples. An objective's `Sampling` names the one it needs."""

from launcher.plugins import choices
from launcher.rl.sources.base import Sampled


def sampled_source(name: str) -> type[Sampled]:
    kind: type[Sampled] = choices(__name__, first="groups")[name]
    return kind
