"""Planning small RL jobs, and reading what they leave."""

from pathlib import Path

from launcher.check import rl_reference

from support.commands import ROOT, write_only

REWARDS = ROOT / "tests/support/rewards.py"


def job(world, *settings):
    return [*world.basics, "eval.size=0", *rl_reference.SETTINGS, *rl_reference.GRPO, "hardware=cpu", *settings]


def planned(world, folder, *settings):
    """A folder for `run_together`."""
    write_only(*job(world, *settings), f"output_dir={folder}")
    return Path(folder)


def rollouts(run, name="ids"):
    return [line[name] for step in rl_reference.logged_steps(Path(run)) for line in step]
