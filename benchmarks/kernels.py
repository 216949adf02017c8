"""Kernels, and bytes moved outside matrix products, in one LoRA pass of Llama-3.1-8B, counted on fake tensors.

A compiled function counts as one kernel for each tensor that it writes. `--inductor` also compiles each for this CPU,
and compares it with the plain path.
"""

import argparse
from functools import reduce
from operator import add

import torch

from launcher.check import tiny
from launcher.check.report import markdown
from launcher.hardware.inventory import take_inventory
from launcher.kernels import fused
from launcher.models.loading.load import build
from launcher.models.work import Work
from launcher.plan import search
from launcher.spec.compose import compose
from launcher.tasks.causal_lm.model import LanguageModel
from launcher.tasks.causal_lm.workload import language_facts

JOB = "recipe=lora_llama8b data.max_length=4096 train.global_batch_size=2 hardware=1gpu hardware.gpu_model=h200"


def counted(setting: str) -> Work:
    spec = compose([*JOB.split(), setting])
    inventory = take_inventory(spec.hardware, to_run_here=False, elsewhere=True)
    fit = search.best_fit(spec, inventory, language_facts(spec, None).workload(spec, "bf16"))
    return reduce(add, fit.trace.work.values())


def inductor_table() -> str:
    model, rows = LanguageModel(build(tiny.config(), torch.bfloat16, False), None, True, True), []
    for name, fusion in fused.attach(model).items():
        fault = fusion.prove(torch.device("cpu"), torch.bfloat16, timed=False)
        rows.append((name, fault or "matches the plain path"))
    return markdown(["fusion", "compiled for the CPU"], rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inductor", action="store_true")
    plain, together = counted("speed.fused=false"), counted("speed.fused=auto")
    moved = [each.moved + each.weights for each in (plain, together)]
    rows = [
        ("kernels", f"{plain.kernels:,.0f}", f"{together.kernels:,.0f}", f"{together.kernels / plain.kernels:.0%}"),
        ("GB moved outside products", *(f"{each / 1e9:,.0f}" for each in moved), f"{moved[1] / moved[0]:.0%}"),
        ("GB moved by thin products", f"{plain.thin / 1e9:,.0f}", f"{together.thin / 1e9:,.0f}", ""),
    ]
    print(markdown(["2 x 4,096 tokens", "plain", "fused", "share"], rows))
    if parser.parse_args().inductor:
        print(f"\n{inductor_table()}")
    return int(together.kernels > plain.kernels / 2 or moved[1] > moved[0] / 2)


if __name__ == "__main__":
    raise SystemExit(main())
