"""Telling a user's own code from the libraries', so that an error can name their line."""

import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from launcher.errors import Refusal, first_line

_NOT_THE_USERS = ("<", str(Path(__file__).parent), sysconfig.get_path("stdlib"))


def is_users_file(filename: str) -> bool:
    return not (filename.startswith(_NOT_THE_USERS) or "-packages/" in filename)


def describe_error(error: BaseException) -> str:
    """The error, and the user's line that led to it."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__)[1:] if is_users_file(frame.filename)]
    where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {first_line(error)}{where}"


@contextmanager
def users_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        raise Refusal(f"the task could not {doing}: {describe_error(error)}") from None
