"""Where the shipped recipes and configuration lie: inside the wheel, or at the top of a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
ROOT = _PACKAGE if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parents[1]
RECIPES = ROOT / "recipes"
CONF = ROOT / "conf"
DATA_PREFIX = "shipped:"


def data_path(path: str) -> str:
    """Expand `shipped:NAME`, which stays valid in forked recipes and across installs."""
    return str(RECIPES / "data" / path.removeprefix(DATA_PREFIX)) if path.startswith(DATA_PREFIX) else path
