"""State what to fine-tune and on what; one plan drives everything else."""

from launcher.tasks.protocol import Task

__all__ = ["Task"]
