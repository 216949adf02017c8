"""Loading the user's functions, and calling them so that a failure names the function and the row."""

import asyncio
import importlib
import importlib.util
import inspect
import random
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from launcher.user_code import describe_error


class Fault(Exception):
    """A whole sentence on what the user's code did wrong. The parent shows it as it stands."""


@cache
def _module(source: str) -> ModuleType:
    if not source.endswith(".py"):
        return importlib.import_module(source)
    sys.path.insert(0, str(Path(source).parent))  # for its neighbours
    name = Path(source).stem if Path(source).stem not in sys.modules else f"launch_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, source)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load(target: str) -> Any:
    """`file.py:NAME` or `module:NAME`."""
    source, _, name = target.rpartition(":")
    try:
        found = getattr(_module(source), name)
    except Exception as error:
        raise Fault(f"cannot load {target}: {describe_error(error)}") from error
    if not callable(found):
        raise Fault(f"{target} is a {type(found).__name__}, which cannot be called.")
    return found


def required_names(function: Any) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return [each.name for each in named if each.default is each.empty]


def accepted(function: Any, offered: dict[str, Any], missing: Any) -> dict[str, Any]:
    """The arguments that it takes. It gets `missing` for a column that only other rows have."""
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    taken = {name: value for name, value in offered.items() if takes_all or name in parameters}
    return dict.fromkeys(required_names(function), missing) | taken


class Call(NamedTuple):
    """One call of the user's code."""

    what: str
    """As in `the reward correct, on tasks.jsonl, line 3,`."""
    seed: tuple[int, ...]
    run: Callable[[], Any]
    on_error: Callable[[Exception], Any] | None = None
    """Gives its result in place of an error, where that is not to stop the run."""


class Caller:
    """Plain functions run one after another, and `async` ones all at once."""

    def __init__(self, say_doing: Callable[[str], None], seconds: float) -> None:
        self.say_doing, self.seconds = say_doing, seconds
        self.loop = asyncio.new_event_loop()  # one for the whole run, since clients that users keep are bound to it

    def _failed(self, call: Call, error: Exception) -> Any:
        if call.on_error is None or isinstance(error, Fault):
            raise Fault(f"{call.what} raised {describe_error(error)}") from error
        return call.on_error(error)

    def _start(self, call: Call) -> Any:
        self.say_doing(call.what)
        random.seed(repr(call.seed))
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(random.Random(repr(call.seed)).getrandbits(32))
        try:
            return call.run()
        except Exception as error:
            return self._failed(call, error)

    async def _finish(self, call: Call, started: Any) -> Any:
        if not inspect.isawaitable(started):
            return started
        self.say_doing(call.what)
        try:
            async with asyncio.timeout(self.seconds) as limit:
                return await started
        except Exception as error:
            if limit.expired():
                raise Fault(f"{call.what} gave no answer in {self.seconds:g} s, which is rl.timeout_seconds.") from None
            return self._failed(call, error)

    def run(self, calls: list[Call]) -> list[Any]:
        started = [self._start(call) for call in calls]

        async def finish_all() -> list[Any]:
            return await asyncio.gather(*map(self._finish, calls, started))

        return self.loop.run_until_complete(finish_all())
