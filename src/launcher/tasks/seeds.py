"""Seeding. Each step is seeded afresh, so that a resumed run needs no generator's state."""

import random

import numpy as np
import torch


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def seed_step(seed: int, step: int, rank: int) -> None:
    seed_everything(int(np.random.SeedSequence([seed, step, rank]).generate_state(1)[0]))
