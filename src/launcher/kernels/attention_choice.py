"""Taking the fastest attention kernel that is installed and right.

FlashAttention 2 is in torch, and 3 and 4 take its place there. cuDNN builds a kernel for each length, so it serves only
where nearly all sequences have the same.
"""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn import attention as torch_attention

from launcher.errors import first_line
from launcher.kernels.attention import Segments, packed_attention, varlen_fault
from launcher.kernels.fused.base import TRIAL_TOKENS, device_seconds, differentiated

_GAIN = 1.05  # less may be noise


@dataclass(frozen=True)
class Flash:
    """A version that torch can register."""

    name: str
    module: str
    capabilities: tuple[int, ...]
    """The major numbers of the cards that it is for."""

    @property
    def is_installed(self) -> bool:
        try:
            return importlib.util.find_spec(self.module) is not None
        except ImportError:  # of a package above it
            return False


VERSIONS = (Flash("FA3", "flash_attn_interface", (9,)), Flash("FA4", "flash_attn.cute", (9, 10)))


def lacks_faster_version(capability: int) -> bool:
    suitable = [each for each in VERSIONS if capability in each.capabilities]
    return bool(suitable) and not any(each.is_installed for each in suitable)


@dataclass(frozen=True)
class Candidates:
    """For a model whose heads have these `sizes`, all of which FlashAttention 2 has proved right for."""

    device: torch.device
    dtype: torch.dtype
    sizes: Sequence[int]
    shares: bool
    length: int
    """Of a usual sequence."""

    def _seconds(self, repeated: bool) -> float:
        length = min(self.length, 2 * TRIAL_TOKENS[self.device.type])
        lengths = [length] * max(1, TRIAL_TOKENS[self.device.type] // length)
        segments = Segments(lengths, self.sizes, self.device, repeated_length=length if repeated else None)
        shapes = [(1, sum(lengths), heads, max(self.sizes)) for heads in (16, 4, 4)]
        states = [
            torch.randn(shape, device=self.device, dtype=self.dtype).transpose(1, 2).requires_grad_()
            for shape in shapes
        ]
        attend = partial(packed_attention, None, *states, None, segments=segments)
        trial = differentiated(lambda: attend()[0], states, self.dtype)
        return min(device_seconds(trial, self.device) for _ in range(4))

    def _try(self, version: Flash | None) -> float | str:
        """Its time, or its fault. None stands for cuDNN."""
        try:
            if version:
                torch_attention.activate_flash_attention_impl(version.name)
            faults = (varlen_fault(self.device, self.dtype, each, self.shares, not version) for each in self.sizes)
            return next(filter(None, faults), None) or self._seconds(repeated=not version)
        except Exception as error:  # built for another torch or card
            return first_line(error)[:200]
        finally:
            if torch_attention.current_flash_attention_impl():
                torch_attention.restore_flash_attention_impl()

    def choose(self, lengths_repeat: bool) -> tuple[bool, list[str]]:
        """Leaves the best FlashAttention active. Returns whether cuDNN is faster still, and what to tell the user."""
        capability = torch.cuda.get_device_capability(self.device)[0] if self.device.type == "cuda" else None
        versions = [each for each in VERSIONS if each.is_installed and capability in (None, *each.capabilities)]
        if not (others := [*versions, *([None] if lengths_repeat and not self.shares else [])]):
            return False, []
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            usual, found = self._seconds(repeated=False), {each: self._try(each) for each in others}
        names = {each: each.name if each else "cuDNN" for each in others}
        notices = [
            f"{names[each]} is left out, because it failed its check: {fault.rstrip('.')}."
            for each, fault in found.items()
            if isinstance(fault, str)
        ]
        faster = {each: time for each, time in found.items() if isinstance(time, float) and time * _GAIN < usual}
        ranked = sorted(faster, key=faster.__getitem__)
        if flash := next(filter(None, ranked), None):
            torch_attention.activate_flash_attention_impl(flash.name)
        if ranked:
            notices.append(
                f"Attention runs on {names[ranked[0]]}, {usual / faster[ranked[0]]:.1f} times as fast as FA2."
            )
        return ranked[:1] == [None], notices
