"""The errors that reach users as a message and never as a traceback."""


class Refusal(Exception):
    """What is wrong, followed by indented lines that say why it matters and how to fix it."""

    def __init__(self, problem: str, *details: str) -> None:
        super().__init__("\n  ".join([problem, *filter(None, details)]))
        self.problem = problem
        self.details = details


class RunError(Refusal):
    """A worker stops on purpose, because going on would give a wrong result."""


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
