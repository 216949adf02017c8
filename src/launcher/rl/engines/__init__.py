"""One file for each value of `rl.engine`."""

from launcher.plugins import choices
from launcher.rl.engines.base import Engine, Setup


def make_engine(setup: Setup) -> Engine:
    engine: Engine = choices(__name__, first="builtin")[setup.plan.engine](setup)
    return engine
