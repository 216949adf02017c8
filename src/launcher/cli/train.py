"""`launch KEY=VALUE…`"""

import shlex
from argparse import ArgumentParser, Namespace

from launcher.api.job import Job
from launcher.api.planning import plan_to_train_here
from launcher.api.run import Run
from launcher.api.sweep import sweep_plans
from launcher.api.training import train_anew
from launcher.cli.display import Screen
from launcher.cli.main import DONE, FAILED, complain_of
from launcher.cli.runs import show_runs
from launcher.cli.screen import say
from launcher.errors import Refusal, RunFailed
from launcher.run.folder import RunFolder
from launcher.run.store import Store
from launcher.spec.dump import spec_yaml
from launcher.spec.layers import key_of
from launcher.terminal import print_recipe


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over values such as train.lr=1e-4,2e-4")
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the composed recipe as YAML, and start nothing")
    parser.add_argument(
        "--or-resume", action="store_true", help="go on with the run in checkpoint.copy_to, if it has one"
    )
    parser.add_argument("--resolve", action="store_true", help="accepted with --cfg, which always resolves ${…}")


def _sweep(arguments: list[str], screen: Screen) -> int:
    root, plans = sweep_plans(arguments, lambda spec: plan_to_train_here(spec, screen), screen)
    folders, worst = [], DONE
    for index, (name, plan) in enumerate(plans):
        say(f"\nRun {index + 1} of {len(plans)}: {name}", "bold")
        folders.append(RunFolder(root / str(index)))
        try:
            train_anew(plan, name, screen)
        except RunFailed as failure:
            complain_of(failure)
            worst = FAILED
        if folders[-1].status().state == "stopped":  # by the user, who means the whole sweep
            break
    say("")
    show_runs(folders, [f"{index}: {name}" for index, (name, _) in enumerate(plans[: len(folders)])])
    say(f"\nOverlay the curves with: launch report {shlex.quote(str(root))}")
    return worst


def _has_copy(job: Job) -> bool:
    if not job.spec.checkpoint.copy_to:
        raise Refusal("--or-resume looks in checkpoint.copy_to, which is not set.")
    return Store(job.spec.checkpoint.copy_to).origin() is not None


def run(options: Namespace) -> int:
    if (options.cfg and options.multirun) or (options.resolve and not options.cfg):
        raise Refusal("--cfg job prints one recipe, and --resolve goes with it.", "To compare several: launch plan -m")
    if options.multirun and options.or_resume:
        raise Refusal("--or-resume is for one run, and -m makes several.")
    if options.multirun:
        return _sweep(options.overrides, Screen())
    job = Job(overrides=options.overrides, display=Screen())
    if options.cfg:
        print_recipe("---\n".join(map(spec_yaml, job.stages.values() or [job.spec])))
    elif options.or_resume and _has_copy(job):
        hardware = [each for each in options.overrides if key_of(each).startswith("hardware")]
        Run.fetch(job.spec.checkpoint.copy_to or "", job.spec.output_dir, display=job.display).resume(
            overrides=hardware
        )
    else:
        job.train()
    return DONE
