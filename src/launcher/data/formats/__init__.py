"""One file for each row format. An objective names the one that it trains on."""

from launcher.data.formats.base import RowFormat
from launcher.plugins import choices
from launcher.spec.schema import Spec


def row_format_of(spec: Spec) -> RowFormat:
    kind: type[RowFormat] = choices(__name__, first="dialogue")[spec.chosen_objective.row_format]
    return kind(spec)
