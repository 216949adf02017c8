"""The evaluation loss of SmolLM2-135M in bf16, with and without FP8, after it trains on a text's short paragraphs."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.common import launch, read_lines
from launcher.check.report import markdown
from launcher.check.tiny import write_jsonl

RATES = {"lora": 1e-3, "full": 1e-4}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a book, say")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--methods", nargs="+", default=list(RATES))
    options = parser.parse_args()
    paragraphs = (" ".join(each.split()) for each in options.text.read_text(encoding="utf-8").split("\n\n"))
    lines = [each for each in paragraphs if 80 < len(each) < 160]
    table, gaps = [], []
    with tempfile.TemporaryDirectory() as folder:
        data = write_jsonl(Path(folder, "lines.jsonl"), [{"text": line} for line in dict.fromkeys(lines)])
        job = ["model.name=HuggingFaceTB/SmolLM2-135M", f"data.path={data}", "precision=bf16", "eval.size=16"]
        job += ["train.steps=16", "train.global_batch_size=4", "train.warmup=2steps", *options.overrides]
        for method in options.methods:
            ends = []
            for fp8 in (False, True):
                run = Path(folder, f"{method}-{fp8}")
                launch(*job, f"method={method}", f"train.lr={RATES[method]}", f"speed.fp8={fp8}", f"output_dir={run}")
                steps = read_lines(run / "metrics.jsonl")
                ends.append(steps[-1]["eval_loss"])
            gaps.append(ends[1] / ends[0] - 1)
            table.append(
                (method, *(f"{each:.4f}" for each in (steps[0]["eval_loss_before"], *ends)), f"{gaps[-1]:+.2%}")
            )
    print(markdown(["method", "before", "without FP8", "with it", "gap"], table))
    return int(max(map(abs, gaps)) > 0.01)


if __name__ == "__main__":
    sys.exit(main())
