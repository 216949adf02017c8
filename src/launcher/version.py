"""Telling one build of the launcher from another."""

import hashlib
from importlib.metadata import version
from pathlib import Path


def exact_version() -> str:
    """With a digest of the source, since many commits share a number."""
    package, digest = Path(__file__).parent, hashlib.sha256()
    for file in sorted([*package.rglob("*.py"), *package.rglob("*.j2")]):
        digest.update(f"{file.relative_to(package)}\0".encode() + file.read_bytes())
    return f"{version('launcher')}+{digest.hexdigest()[:12]}"
