"""An encoder among `rl.reward`."""

import torch

from launcher.data.dialogue import Message
from launcher.data.plain_encoder import PlainEncoder, as_pair
from launcher.models.tokenizer import load_tokenizer
from launcher.models.with_loss import to_device
from launcher.rewards.messages import Chat
from launcher.spec.schema import Spec
from launcher.tasks.encoder.model import build, lay_out


class EncoderReward:
    """Call it on a rollout's messages. It reads the last one beside all before it, cut to its own length."""

    def __init__(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> None:
        self.encoder, self.device = PlainEncoder(load_tokenizer(spec.model), spec), device
        self.model = build(spec, (), weights=True).requires_grad_(False).to(device, dtype).eval()

    @torch.no_grad()
    def __call__(self, chat: Chat) -> float:
        example = self.encoder.scored([as_pair([Message(each["role"], each["content"]) for each in chat])], {})
        return float(self.model.scores(to_device(lay_out([example], pad=0, writes=False), self.device)))
