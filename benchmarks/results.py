"""Every architecture in transformers, shrunken: a run's adapter and its export must both pass the proof.

Each is saved as `benchmarks.architectures` saves it, takes one large step through the real planner and worker, and is
exported. A refusal before step 1 is counted apart from a failure after it.
"""

import argparse
import importlib
import io
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import torch
import transformers

from benchmarks import architectures
from benchmarks.architectures import CAUSAL, IMAGE_TEXT, NOT_RUN, SECONDS
from launcher import Job, Refusal, Run
from launcher.api.planning import plan_to_train_here, write_run
from launcher.check import tiny
from launcher.errors import first_line
from launcher.noise import quiet_libraries
from launcher.results import proof, stock
from launcher.run.create import new_folder
from launcher.train.watchdog import Watchdog
from launcher.train.worker import join, train

PROVED, REFUSED, NOT_TRAINED, FAILED = (
    "Proved",
    "Refused before step 1",
    "Failed in the trial step",
    "Failed after training",
)


def _in_this_process(trial: proof.Trial, scratch: Path) -> proof.Verdict:
    """A process of its own for each proof would spend most of the time on imports."""
    with tempfile.TemporaryDirectory() as folder:
        return stock.verdict_on(trial, Path(folder))


def judge(kind: str, settings: list[str], folder: Path) -> tuple[str, str]:
    for index, options in enumerate(architectures.choices(kind)):
        try:
            architectures.save_small(kind, architectures.small_config(kind, options), base := folder / str(index))
            architectures.stock_pass(kind, base)
            break
        except Exception:
            continue
    else:
        return NOT_RUN, ""
    tiny.tokenizer().save_pretrained(base)
    job = [f"model.name={base}", f"data.path={tiny.write_jsonl(folder / 'rows.jsonl', tiny.rows(2))}", "lora.r=2"]
    job += ["train.steps=1", "train.lr=0.02", "eval.size=0", "memory.must_fit=false", f"hardware.cache_dir={folder}"]
    run = None
    try:
        job = Job(hardware="cpu", overrides=[*job, *settings, f"output_dir={folder / 'run'}"])
        plan = plan_to_train_here(job.spec, job.display)
        write_run(run := new_folder(plan.spec, ""), plan)
        run.begin_attempt()
        train(run, plan, join(plan, watchdog := Watchdog(run, plan, 0)), watchdog, print)
        Run(run.path).export()
    except Exception as error:
        why = f"{type(error).__name__}: {first_line(error)}".replace(str(folder), "")
        if run and run.metrics():
            return FAILED, why
        return REFUSED if isinstance(error, Refusal) else NOT_TRAINED, why
    return PROVED, ""


def _work(kind: str, settings: list[str], folder: Path) -> None:
    signal.alarm(SECONDS)
    proof.run_trial = _in_this_process
    with redirect_stdout(io.StringIO()):
        (folder / "outcome.json").write_text(json.dumps(judge(kind, settings, folder)))
    os._exit(0)


def in_own_process(settings: list[str], kind: str) -> tuple[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        process = multiprocessing.get_context("fork").Process(target=_work, args=(kind, settings, Path(folder)))
        process.start()
        process.join()
        outcome = Path(folder, "outcome.json")
        return tuple(json.loads(outcome.read_text())) if outcome.exists() else (FAILED, f"exit {process.exitcode}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=sorted({*CAUSAL, *IMAGE_TEXT}), help="values of model_type")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="such as method=qlora")
    parser.add_argument("--jobs", type=int, default=2)
    options, counts = parser.parse_args(), Counter[str]()
    warnings.simplefilter("ignore")
    quiet_libraries()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    for name in (
        "deepspeed",
        "launcher.tasks.causal_lm.export",
        "launcher.plan.planner",
    ):  # once, rather than in each fork
        importlib.import_module(name)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        outcomes = pool.map(partial(in_own_process, options.set), options.kinds)
        for kind, (outcome, why) in zip(options.kinds, outcomes, strict=True):
            print(kind, outcome, why, sep=" | ", file=sys.stderr, flush=True)
            counts[outcome] += 1
    print("\n".join(f"{count:4} {outcome}" for outcome, count in counts.most_common()))
    return int(counts[FAILED] > 0)


if __name__ == "__main__":
    raise SystemExit(main())
