"""Captions from feature vectors: a mapper turns each into a prefix for a language model. The data is synthetic."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import GPT2Config, GPT2LMHeadModel

from launcher import Task

FEATURES, PREFIX, VOCABULARY = 16, 4, 64
Example = tuple[Tensor, Tensor]


class Captioner(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.mapper = nn.Sequential(nn.Linear(FEATURES, 2 * width), nn.Tanh(), nn.Linear(2 * width, PREFIX * width))
        no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        config = GPT2Config(
            vocab_size=VOCABULARY, n_embd=width, n_layer=layers, n_head=4, use_cache=False, **no_dropout
        )
        self.language_model = GPT2LMHeadModel(config)  # for real use: from_pretrained("gpt2")

    def forward(self, features: Tensor, caption: Tensor) -> Tensor:
        """The logits that predict each word of the caption."""
        words = self.language_model.get_input_embeddings()(caption[:, :-1].clamp(min=0))
        prefix = self.mapper(features).unflatten(1, (PREFIX, -1)).to(words.dtype)
        inputs = torch.cat([prefix, words], dim=1)
        return self.language_model(inputs_embeds=inputs, attention_mask=inputs.new_ones(inputs.shape[:2])).logits[
            :, PREFIX - 1 :
        ]


class PrefixCaptioning(Task):
    def __init__(self, width: int = 128, layers: int = 4) -> None:
        self.width, self.layers = width, layers

    def build_model(self) -> nn.Module:
        return Captioner(self.width, self.layers)

    def examples(self, split: str) -> list[Example]:
        """A caption lists the strongest features, strongest first."""
        count, seed = (2048, 0) if split == "train" else (64, 1)
        features = torch.randn(count, FEATURES, generator=torch.Generator().manual_seed(seed))
        return [(each, each.argsort(descending=True)[: 2 + index % 5]) for index, each in enumerate(features)]

    def sizes(self, split: str) -> list[int]:
        return [PREFIX + len(caption) for _, caption in self.examples(split)]

    def collate(self, examples: list[Example]) -> Example:
        features, captions = zip(*examples, strict=True)
        return torch.stack(features), nn.utils.rnn.pad_sequence(list(captions), batch_first=True, padding_value=-100)

    def count(self, batch: Example) -> int:
        return int((batch[1] >= 0).sum())

    def loss(self, model: nn.Module, batch: Example) -> Tensor:
        return functional.cross_entropy(model(*batch).flatten(0, 1).float(), batch[1].flatten(), reduction="sum")
