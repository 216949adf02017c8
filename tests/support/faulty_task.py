"""A small regression task that can fail in a chosen way, on a chosen rank, in a chosen step."""

import ctypes
import os
import re
import signal
import sys
import time
from pathlib import Path

import torch
from torch import nn

from launcher import Task
from launcher.run.folder import RunFolder

TRIAL_PASSES = 3


class Faulty(Task):
    def __init__(self, fault=None, rank=0, step=3, pause=0.0, hold=None, width=7, dropout=0.0, most_examples=1000):
        self.fault, self.rank, self.step, self.pause, self.hold = fault, rank, step, pause, hold
        self.width, self.dropout, self.most_examples = width, dropout, most_examples
        self.passes = -TRIAL_PASSES

    def build_model(self):
        if self.fault == "unseeded":
            torch.manual_seed(int(os.environ.get("RANK", 0)))
        blocks = [
            nn.Sequential(nn.Linear(self.width, self.width), nn.Tanh(), nn.Dropout(self.dropout)) for _ in range(2)
        ]
        return nn.Sequential(nn.Linear(3, self.width), *blocks, nn.Linear(self.width, 1))

    def examples(self, split):
        generator = torch.Generator().manual_seed(len(split))
        return list(torch.randn(24 if split == "train" else 4, 3, generator=generator))

    def collate(self, examples):
        return torch.stack(examples)

    def count(self, batch):
        return len(batch)

    def loss(self, model, batch):
        loss = (model(batch)[:, 0] - batch.sum(dim=1).sin()).square().sum()
        if not model.training or "LOCAL_RANK" not in os.environ:
            return loss
        if len(batch) > self.most_examples:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        self.passes += 1
        time.sleep(self.pause * (self.passes > 0))
        if self.passes == self.step and self.hold:
            self.wait_for_a_stop()
        if self.passes == self.step and int(os.environ.get("RANK", 0)) == self.rank:
            return self.break_down(loss)
        return loss

    def wait_for_a_stop(self):
        """While the file `hold` exists, the run cannot finish before a test has interrupted it."""
        while Path(self.hold).exists() and not RunFolder(Path(sys.argv[1])).stop_file.exists():
            time.sleep(0.05)

    def break_down(self, loss):
        if self.fault == "error":
            raise ValueError(f"the task broke, with {os.environ.get('HF_TOKEN')} in its message")
        if self.fault == "device-memory":
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 GiB.")
        if self.fault == "memory-once" and not Path("ran-out").exists():
            Path("ran-out").touch()
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 GiB.")
        if self.fault == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "crash":
            ctypes.string_at(0)
        if self.fault == "hang":
            time.sleep(600)
        if self.fault == "frozen":
            re.match("(a*)*b", "a" * 60)  # it keeps Python's lock, so the worker's own watchdog cannot run
        if self.fault == "nan-gradient":
            return loss + (loss - loss).sqrt()
        return loss * float("nan") if self.fault == "nan" else loss
