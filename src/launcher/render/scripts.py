"""Shell scripts from templates. Whatever a user typed goes through `quote`, and so stays text."""

import re
from dataclasses import dataclass
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from launcher.plan.schema import Plan
from launcher.render.accelerate import rendezvous_port
from launcher.spec.quantities import seconds


def quote(value: object) -> str:
    """One shell word. Escapes rather than single quotes around `$` and the like, which shellcheck takes for slips."""
    text = str(value)
    if re.fullmatch(r"[\w@%+:,./-]+", text, re.ASCII):
        return text
    if re.fullmatch(r"[^$`\\'~‘’“”]*", text) and text.isprintable():
        return f"'{text}'"
    plain = set(range(32, 127)) - set(b"\\'")
    return (
        "$'"
        + "".join(chr(byte) if byte in plain else f"\\{byte:03o}" for byte in text.encode(errors="surrogateescape"))
        + "'"
    )


def render(template: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("launcher.render"),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
        comment_start_string="{##",
    )
    environment.filters["quote"] = quote
    return environment.get_template(template).render(values)


@dataclass(frozen=True)
class Workers:
    """All that starting a run's processes depends on. It is known before the rest of the plan."""

    ranks_per_node: tuple[int, ...]
    threads: int
    environment: dict[str, str]
    start_timeout: str
    hang_timeout: str

    @staticmethod
    def of(plan: Plan) -> "Workers":
        hardware = plan.spec.hardware
        return Workers(
            plan.ranks_per_node, plan.threads, plan.environment, hardware.start_timeout, hardware.hang_timeout
        )


def torchrun_script(workers: Workers, plan: Plan | None, python: str, can_delay_shutdown: bool) -> str:
    """Without a plan, the workers get the script's argument in place of its folder."""
    return render(
        "torchrun.sh.j2",
        workers=workers,
        nodes=len(workers.ranks_per_node),
        plan=plan,
        python=python,
        port=plan and rendezvous_port(plan),
        start_timeout=round(seconds(workers.start_timeout)),
        # After a signal torchrun would kill the workers in 30 s, too soon to finish a step and save.
        shutdown_timeout=round(seconds(workers.hang_timeout)) if can_delay_shutdown else None,
    )
