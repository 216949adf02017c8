"""A forward pass on `cuda` tensors without a card. It finds a tensor left on the host, or a CUDA-only call gone wrong.

Fake tensors have a shape and a device but no values, and raise when devices mix. A backward pass needs a real card.
"""

from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from launcher.check import tiny
from launcher.check.bench import Bench
from launcher.check.result import Skipped, require
from launcher.compat.torch import FakeTensorMode
from launcher.data.batch import collate
from launcher.data.examples import Tokens
from launcher.kernels.attention import head_sizes
from launcher.models.blocks import find_blocks
from launcher.models.loading.load import build
from launcher.models.loading.place import Placement
from launcher.models.quantize import FORMATS
from launcher.models.with_loss import ModelWithLoss, to_device
from launcher.plan.skeleton import make_fake
from launcher.spec.compose import compose
from launcher.tasks.causal_lm.build import build_language_model
from launcher.transforms import Transforms
from launcher.transforms.base import Settings

METHODS = (
    *("method=full", "method=lora", "method=lora lora.dora=true", "method=qlora", "method=lora_int8"),
    *("method=full kl.beta=0.1", "method=lora objective=dpo"),
)


def forward(bench: Bench, setting: str) -> str:
    if torch.version.cuda is None:
        raise Skipped("it needs torch's CUDA build")
    spec, card, dtype = compose([*bench.tiny_job, *setting.split()]), torch.device("cuda", 0), torch.bfloat16

    def load(name: str, revision: str | None) -> Any:
        return build(tiny.config(), dtype, False)

    with torch.device("meta"):
        model: nn.Module = build_language_model(spec, load, 0, packed=True, chunked=True, weights=False)
    batch = collate([Tokens(np.ones(length, np.int32), np.arange(length) > 0) for length in (9, 14)], packed=True)
    # The shape environment lets int8 have any number of outlier columns.
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
    unpinned = mock.patch.object(torch.Tensor, "pin_memory", torch.Tensor.clone)  # pinning needs a driver
    with mode, unpinned, torch.no_grad():
        make_fake(model, card)
        transforms = Transforms(Settings(card, dtype, quantized=FORMATS.get(spec.method)))
        placement = Placement(card, dtype, torch.float32, transforms.convert, from_files=False)
        placement.apply(model, list(find_blocks(model).values()), lambda *_: None)
        model.flash_sizes = head_sizes([model.policy])  # type: ignore[assignment]
        root = ModelWithLoss(spec.chosen_objective.loss, model, card, dtype)
        loss = root(to_device(batch, card))["loss"]
    return require(loss.device == card, f"the loss is on {loss.device}")
