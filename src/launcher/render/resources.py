"""What a job asks for on each node."""

import math

from launcher.plan.schema import Plan
from launcher.units import GIB

_RAM_MARGIN = 1.25


def cores_per_rank(plan: Plan) -> int:
    return 4 if plan.offload == "none" else 8


def ram_gib(plan: Plan) -> int:
    return math.ceil(plan.host_peak_bytes * _RAM_MARGIN / GIB) + 1
