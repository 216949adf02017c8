"""Pinning host memory where it lies. torch's own pinning would copy it into a buffer of the next power of two."""

import weakref
from collections.abc import Iterable
from contextlib import suppress

import torch
from torch import Tensor

from launcher.units import MIB

_LEAST = MIB  # smaller ones gain little, and would share their pages


def pin_in_place(tensors: Iterable[Tensor]) -> int:
    """A card then reads them at the link's full rate, beside its work. Returns the bytes that the driver refused."""
    runtime, refused = torch.cuda.cudart(), 0
    for storage in {each.untyped_storage() for each in tensors if each.nbytes >= _LEAST}:
        if int(runtime.cudaHostRegister(storage.data_ptr(), storage.nbytes(), 0)) == 0:
            weakref.finalize(storage, runtime.cudaHostUnregister, storage.data_ptr()).atexit = False
        else:
            refused += storage.nbytes()
            with suppress(RuntimeError):  # the next kernel reports the error again, once
                torch.ones(1, device="cuda")
    return refused
