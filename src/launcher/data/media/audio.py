"""From a recording's file to one channel at the model's rate, as transformers loads it for inference."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from launcher.data.media.items import Size, Unreadable

LEAST_SECONDS, MOST_SECONDS = 0.1, 3600
_BLOCK = 2**18


@contextmanager
def _opened(content: bytes) -> Iterator[soundfile.SoundFile]:
    try:
        with soundfile.SoundFile(io.BytesIO(content)) as sound:
            yield sound
    except soundfile.LibsndfileError as error:
        problem = f"is not a recording, or is damaged: {error.error_string.rstrip('.')}"
        raise Unreadable(problem, "These formats are read: WAV, FLAC, MP3, Ogg and AIFF.") from None


def measure(content: bytes, rate: int) -> Size:
    """It is read through, since a header does not tell that a file was cut short."""
    with _opened(content) as sound:
        frames = 0
        while (count := len(sound.read(_BLOCK, dtype="float32"))) and frames <= MOST_SECONDS * sound.samplerate:
            frames += count
        seconds = frames / sound.samplerate
    if not LEAST_SECONDS <= seconds <= MOST_SECONDS:
        problem = "is over an hour long" if seconds > MOST_SECONDS else f"is shorter than {LEAST_SECONDS} seconds"
        raise Unreadable(problem, "Mend or remove that row.")
    return (math.ceil(frames * rate / sound.samplerate),)


def decode(content: bytes, size: Size, rate: int) -> NDArray[np.float32]:
    with _opened(content) as sound:
        samples = sound.read(dtype="float32", always_2d=True).mean(axis=1)
        samples = samples if sound.samplerate == rate else soxr.resample(samples, sound.samplerate, rate)
    return np.pad(samples[: size[0]], (0, max(0, size[0] - len(samples))))


def made_up(size: Size) -> NDArray[np.float32]:
    """A tone that rises, and starts again."""
    return (0.3 * np.sin((np.arange(size[0]) % 8000) ** 2 / 20_000)).astype(np.float32)
