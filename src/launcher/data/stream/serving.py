"""What the reader's process runs. Its classes are imported by name, so that rank 0 can unpickle their objects."""

from launcher.data.stream.mixing import ReadAhead

__all__ = ["ReadAhead"]
