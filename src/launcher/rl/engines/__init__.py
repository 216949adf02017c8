"""One file for each value of `rl.engine`, and one for the built-in engine where prompts have images or audio."""

from launcher.plugins import choices
from launcher.rl.engines.base import Engine, Setup


def make_engine(setup: Setup) -> Engine:
    engine: Engine = choices(__name__, first="builtin")["with_media" if setup.spec.model.media else setup.plan.engine](
        setup
    )
    return engine
