"""`launch import` over other projects' own example configs, which are not part of this repository."""

import argparse
import re
from collections import Counter
from pathlib import Path

import yaml

from launcher.check.report import markdown
from launcher.errors import Refusal
from launcher.importer import translate
from launcher.importer.axolotl import MODEL_KEY as AXOLOTL
from launcher.importer.llama_factory import MODEL_KEY as LLAMA_FACTORY

LEAST_VALID = 0.75
_VIDEO = re.compile("video", re.IGNORECASE)
_ONLINE = ("grpo", "gdpo", "ebft", "ppo")


def is_in_scope(config: object) -> bool:
    """A training config, with no video or online RL."""
    if not isinstance(config, dict) or not config.keys() & {AXOLOTL, LLAMA_FACTORY}:
        return False
    data = config.get("datasets") or config.get("pretraining_dataset") or config.get("dataset")
    return bool(data) and not _VIDEO.search(str(data)) and (config.get("rl") or config.get("stage")) not in _ONLINE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    rows, lacking, refusals, shares = [], Counter[str](), [], []
    for folder in parser.parse_args().folders:
        counts = Counter[str]()
        for file in sorted(folder.rglob("*.y*ml")):
            counted = is_in_scope(yaml.safe_load(file.read_bytes()))
            counts.update(files=1, scope=counted)
            try:  # anything else that it raises ends the benchmark
                (found := translate(file)).text()
            except Refusal as refusal:
                refusals += [refusal.problem] if counted else []
                continue
            if counted:
                counts.update(valid=1, whole=not found.unsupported)
                lacking.update({each.partition(":")[0] for each in found.unsupported})
        rows.append((folder, *(counts[name] for name in ("files", "scope", "valid", "whole"))))
        shares.append(counts["valid"] / counts["scope"])
    print(markdown(["folder", "files", "no video or online RL", "valid recipes", "with nothing unsupported"], rows))
    print("\nUnsupported:", ", ".join(f"{name} ({count})" for name, count in lacking.most_common()))
    print("\nRefused:", *refusals, sep="\n")
    return int(min(shares) < LEAST_VALID)


if __name__ == "__main__":
    raise SystemExit(main())
