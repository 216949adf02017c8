"""Many nodes, on a real Slurm whose nodes are network namespaces of this machine."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from launcher.check import reference
from launcher.check.batch import run_together
from launcher.schedulers.slurm.request import JobRequest
from launcher.schedulers.slurm.script import multinode_script
from launcher.spec.compose import compose_hardware
from launcher.spec.schema import Hardware

from support import stages
from support.commands import (
    ROOT,
    TIMEOUT,
    call,
    curve,
    execute,
    metrics,
    read_json,
    refused,
    wait_until,
    write_only,
)
from support.sweep import in_sweep

CLUSTER, MULTINODE = ROOT / "tests/support/slurm-cluster", ROOT / "scripts/slurm/multinode.sh"
SHELLCHECK = Path(sys.executable).with_name("shellcheck")
ON_CPU = "hardware.device_type=cpu"
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster():
    """Two nodes with four declared GPUs each. No Slurm client runs unless this succeeds."""
    folder = Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))
    settings = {"SLURM_CLUSTER_DIR": str(folder), "SLURM_CLUSTER_NET": "10.213.91"}
    started = subprocess.run([CLUSTER, "up", "2", "4"], env=os.environ | settings, capture_output=True, text=True)
    if started.returncode:
        shutil.rmtree(folder, ignore_errors=True)
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no test cluster: {started.stderr.strip()}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        patch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin")
        tag = next(path.name for path in folder.glob("sl*") if path.name != "slurm.conf")
        yield SimpleNamespace(folder=folder, head="10.213.91.1", namespaces=[f"{tag}-1", f"{tag}-2"])
    execute(CLUSTER, "down", env=os.environ | settings)


def sbatch(options, *arguments):
    return execute("sbatch", "--parsable", *options.split(), MULTINODE, *arguments).out.strip()


def finish(job):
    """The job's last state, once it has left the queue."""
    wait_until(lambda: not execute("squeue", "-h", "-j", job, expect=None).out)
    return re.search(r"JobState=(\w+)", execute("scontrol", "show", "job", job).out)[1]


def log(job):
    return Path(f"slurm-{job}.out").read_text()


def places(run):
    return [(entry["host"], entry["local_rank"]) for entry in read_json(Path(run, "placement.json"))]


@pytest.fixture(scope="module")
def unbroken(once, faulty):
    """The small task's 30 steps in one process."""

    def make(folder):
        write_only(*faulty, "train.steps=30", "hardware=cpu", f"output_dir={folder / 'run'}")
        run_together([folder / "run"])

    return curve(once("unbroken", make) / "run")


def test_multinode_script_is_the_templates():
    assert MULTINODE.read_text() == multinode_script(), "run `make docs`"


def test_site_settings_reach_the_job_script_as_text(faulty):
    Path("site.yaml").write_text(
        "nodes: 2\ndevices_per_node: 3\ngpu_model: a6000\nslurm:\n  partition: gpu\n  account: 007\n  qos: "
        "long\n  time: 12:00:00\n"
        "  constraint: a|b\n  gpu_type: a6000\n  setup: [module load cuda]\n  container: "
        "apptainer exec --nv 'my image.sif'\n"
        "  directives: [--mail-type=END]\n"
    )
    run = Path("it's 100% $HOME").absolute()
    call("plan", *faulty, "hardware=site.yaml", "--out", run)
    lines = (run / "job.sbatch").read_text().splitlines()
    for option in (
        "nodes=2",
        "gres=gpu:a6000:3",
        "cpus-per-task=12",
        "time=12:00:00",
        "account=007",
        "constraint=a|b",
        "mail-type=END",
    ):
        assert f"#SBATCH --{option}" in lines
    assert f'#SBATCH --output="{Path.cwd()}/it\'s 100%% $HOME/logs/slurm-%j.out"' in lines
    assert "container=(apptainer exec --nv 'my image.sif')" in lines
    assert lines.index("module load cuda") < lines.index("set -euo pipefail")
    assert not [line for line in lines if "DISABLE" in line]
    execute(SHELLCHECK, run / "job.sbatch", run / "torchrun.sh")


@pytest.mark.parametrize(
    ("argument", "told"),
    [
        ("hardware.slurm.partition=a\n#SBATCH --x", "without spaces or quotes"),
        ("hardware.slurm.directives=--nodes=9", "derived from the plan"),
        ("hardware.slurm.directives=--x\nrm -r x", "one sbatch option"),
        ("hardware.slurm.time=tomorrow", "12:00:00"),
    ],
)
def test_site_settings_that_cannot_stay_text_are_refused(argument, told, faulty):
    assert told in refused("plan", *faulty, "hardware=2nodes_3xa6000", argument, "--out", "run")
    assert "line break" in refused("plan", *faulty, "hardware=2nodes_3xa6000", "--out", "two\nlines")


def test_many_nodes_are_never_run_on_one(faulty):
    assert "launch submit" in refused(*faulty, "hardware=2nodes_3xa6000")


@slow
@pytest.mark.sweep
def test_six_ranks_on_two_nodes_under_zero2_with_offload(cluster, world):
    job = sbatch(
        "-N2 --gres=gpu:3",
        *world.arguments,
        ON_CPU,
        "method=full",
        "strategy=zero2",
        "offload=optimizer",
        "output_dir=run",
    )
    assert finish(job) == "COMPLETED", log(job)
    assert places("run") == [(host, rank) for host in ("node1", "node2") for rank in range(3)]
    assert {entry["strategy"] for entry in read_json("run/placement.json")} == {"zero2"}
    assert curve(Path("run")) == pytest.approx(curve(reference.fine_tune(world.model, world.rows)[1]), abs=1e-4)
    assert log(job).count("Plan\n") == 1
    assert "step 6/6" in log(job)


@slow
@pytest.mark.sweep
def test_fsdp_across_uneven_nodes_uses_every_gpu(cluster, faulty, unbroken):
    job = sbatch("-N2 --gpus=6", *faulty, ON_CPU, "strategy=fsdp", "train.steps=30", "output_dir=run")
    assert finish(job) == "COMPLETED", log(job)
    assert places("run") == [("node1", 0), ("node1", 1), ("node1", 2), ("node1", 3), ("node2", 0), ("node2", 1)]
    assert curve(Path("run")) == pytest.approx(unbroken, abs=1e-4)


@slow
@pytest.mark.sweep
def test_script_works_as_it_is_with_the_default_recipe(cluster, smollm):
    job = sbatch("", ON_CPU, "train.steps=1", "train.global_batch_size=2", "eval.size=0")
    assert finish(job) == "COMPLETED", log(job)
    assert places(f"runs/quickstart-job{job}") == [("node1", 0), ("node2", 0)]
    assert "comes from recipe=quickstart. This trains HuggingFaceTB/SmolLM2-135M on shipped:cafe" in log(job)


# What an interactive job leaves in the shell that submits another.
INHERITED = {"SLURM_MEM_PER_NODE": "100", "SLURM_MEM_PER_CPU": "50", "SLURM_CPU_BIND": "quiet,mask_cpu:0x10000"}
INHERITED |= {"SLURM_CPUS_PER_TASK": "99", "SLURM_GPUS_PER_TASK": "3", "SLURM_NTASKS": "7", "PMI_SIZE": "7"}


@slow
@pytest.mark.parametrize(
    ("options", "ranks"),
    [
        in_sweep("--gres=gpu:2 --mem=40G", [2, 2]),
        in_sweep("--gpus-per-node=2 --mem-per-gpu=20G", [2, 2]),
        ("--gpus=4 --cpus-per-gpu=4", [3, 1]),
        in_sweep("--ntasks-per-node=2 --gpus-per-task=1", [2, 2]),
        in_sweep("--exclusive --mem=0", [4, 4]),
    ],
)
def test_every_ordinary_way_to_ask_for_gpus(options, ranks, cluster, faulty, unbroken, monkeypatch):
    for name, value in INHERITED.items():
        monkeypatch.setenv(name, value)
    job = sbatch(options, *faulty, ON_CPU, "train.steps=2", "train.decay_steps=30", "output_dir=run")
    assert finish(job) == "COMPLETED", log(job)
    assert places("run") == [(f"node{node}", rank) for node, count in enumerate(ranks, 1) for rank in range(count)]
    assert curve(Path("run")) == pytest.approx(unbroken[:4], abs=1e-4)
    assert "quickstart" not in log(job)


def successor(job):
    assert finish(job) == "COMPLETED", log(job)
    return re.search(r"Job (\d+) takes its place", log(job))[1]


@slow
def test_job_without_gpus_submits_one_with_them(cluster):
    job = sbatch("--time=7 --job-name=mine", "hardware.devices_per_node=3")
    second = successor(job)
    assert finish(second) == "FAILED", "these GPUs are only declared"
    assert "node1 has no usable GPU for each rank: Slurm gave it 3" in log(job)
    details = execute("scontrol", "show", "job", second).out.split()
    assert {"JobName=mine", "TimeLimit=00:07:00", "NumNodes=2", "CPUs/Task=12", "MinMemoryNode=32G"} <= set(details)


@slow
@pytest.mark.sweep
def test_job_with_one_cores_ram_submits_one_that_trains_under_its_name(cluster, faulty):
    job = sbatch("--gres=gpu:1 --mem-per-cpu=1G", *faulty, ON_CPU, "train.steps=1")
    assert finish(successor(job)) == "COMPLETED", log(job)
    assert places(f"runs/run-job{job}") == [("node1", 0), ("node2", 0)]


@pytest.mark.parametrize("asked", ["gres:gpu:a100:2", "gres/gpu:a100:2", "gres/gpu:a100=2", "gpu:a100:2"])
def test_gpu_requests_as_each_slurm_spells_them(asked):
    text = (
        f"NumNodes=2 NumCPUs=2 CPUs/Task=1\n JOB_GRES=gpu:a100:3,gpu:2080ti:1\n MinMemoryCPU=2G\n TresPerNode={asked}"
    )
    assert (JobRequest(text).gpus, JobRequest(text).step_options()) == (4, [])
    assert "--gpus-per-node=a100:2" in JobRequest(text).fuller(Hardware())[0]


@pytest.mark.parametrize(
    ("written", "lines"),
    [
        ('export A="x y"', ['export A="x y"']),
        ("export NCCL_IB_HCA=mlx5_0,mlx5_1", ["export NCCL_IB_HCA=mlx5_0,mlx5_1"]),
        ("[module load cuda, export A='1, 2']", ["module load cuda", "export A='1, 2'"]),
        (
            """[module purge,module load cuda, 'export B="0,1"']""",
            ["module purge", "module load cuda", 'export B="0,1"'],
        ),
    ],
)
def test_setup_lines_keep_their_quotes_and_commas(written, lines):
    Path("site.yaml").write_text(f"slurm:\n  setup: {written}\n  directives: [--mail-type=END,FAIL, --nice]\n")
    from_file = compose_hardware(["hardware=site.yaml"]).slurm
    assert list(from_file.setup) == list(compose_hardware([f"hardware.slurm.setup={written}"]).slurm.setup) == lines
    assert from_file.directives == ("--mail-type=END,FAIL", "--nice")


def test_comma_that_could_end_a_setup_line_or_not_is_refused():
    assert "the comma before '1'" in refused("plan", "recipe=quickstart", "hardware.slurm.setup=[export A=0,1]")


@slow
@pytest.mark.parametrize(
    ("options", "arguments", "told"),
    [
        ("--gres=gpu:1", [], "node1 has no usable GPU"),
        ("--gres=gpu:1 --mem-per-gpu=1G", [ON_CPU], "RAM leaves each"),
        (
            "--gres=gpu:3 --exclusive",
            ["hardware=2nodes_3xa6000", ON_CPU, "hardware.devices_per_node=4"],
            "Slurm gave node1 3",
        ),
        ("--gres=none --gpus-per-node=2", ["hardware=2cpu"], "says 1 node, and Slurm gave 2"),
        ("--gpus-per-task=2", [ON_CPU, "hardware.devices_per_node=1"], "Slurm gave node1 2"),
        ("", [ON_CPU, "hardware.network_interface=ib0"], "node1 has no network interface ib0"),
    ],
)
def test_hardware_that_contradicts_the_allocation_is_refused(options, arguments, told, cluster):
    job = sbatch(options, *arguments)
    assert finish(job) == "FAILED"
    assert told in log(job)


@slow
@pytest.mark.cold
@pytest.mark.sweep
def test_signalled_job_requeues_and_ends_as_the_unbroken_run(cluster, faulty, hold, unbroken):
    job = sbatch("", *faulty, ON_CPU, "train.steps=30", f"task.args.hold={hold}")
    run = Path(f"runs/run-job{job}")
    wait_until(lambda: len(metrics(run)) >= 2)
    first_plan = read_json(run / "plan.json")
    execute("scancel", "--batch", "--signal=USR1", job)
    wait_until(lambda: "Going on from" in log(job))
    hold.unlink()
    assert finish(job) == "COMPLETED", log(job)
    assert "Restarts=1" in execute("scontrol", "show", "job", job).out
    assert re.findall(r"Going on from step (\d+)", log(job)) == ["3"]
    assert read_json(run / "plan.json") == first_plan
    assert curve(run) == pytest.approx(unbroken, abs=1e-4)


@slow
@pytest.mark.cold
@pytest.mark.sweep
def test_worker_killed_on_the_second_node_ends_the_job_with_one_report(cluster, faulty):
    arguments = ["task.args.fault=killed", "task.args.rank=3", "train.steps=1000", "output_dir=run"]
    job = sbatch("--gres=gpu:2", *faulty, ON_CPU, *arguments)
    wait_until(lambda: len(metrics("run")) >= 2)
    wait_until(lambda: not execute("squeue", "-h", "-j", job).out, 60)
    assert finish(job) == "FAILED"
    assert "Restarts=0" in execute("scontrol", "show", "job", job).out
    assert log(job).count("The run failed") == 1
    assert "rank 3 on node2 was killed by SIGKILL in step 3" in log(job)
    assert "SIGTERM" not in log(job)


@slow
@pytest.mark.sweep
def test_two_jobs_share_nodes_and_submit_stop_resume_and_after_work(cluster, faulty, hold, unbroken):
    common = [*faulty, ON_CPU, "hardware.nodes=2", "hardware.slurm.partition=main", "train.steps=30"]
    assert "Slurm rejects the job" in refused("submit", *common, "hardware.slurm.partition=none", "output_dir=rejected")
    assert not Path("rejected").exists()
    first, second, third = (Path(name).absolute() for name in ("it's 100% $HOME", "second", "third"))
    told = call("submit", *common, f"task.args.hold={hold}", f"output_dir={first}").out
    job = re.search(r"Submitted job (\d+)", told)[1]
    call("submit", *common, f"task.args.hold={hold}", f"output_dir={second}")
    last = re.search(r"Submitted job (\d+)", call("submit", *common, f"output_dir={third}", "--after", second).out)[1]
    assert "PENDING" in call("status", third).out

    wait_until(lambda: metrics(first) and metrics(second))
    assert f"{job}: RUNNING" in call("status", first).out
    assert "The run is stopped" in call("stop", first).out
    assert finish(job) == "COMPLETED"
    assert "Stopped after step" in Path(re.search(r"Log: (.*)", told)[1]).read_text()
    hold.unlink()
    with (first / "job.sbatch").open("a") as script:
        script.write("echo my own line\n")
    again = re.search(r"Submitted job (\d+)", call("resume", first).out)[1]
    assert (finish(again), finish(last)) == ("COMPLETED", "COMPLETED")
    assert "my own line" in (first / f"logs/slurm-{again}.out").read_text()
    for run in (first, second, third):
        assert curve(run) == pytest.approx(unbroken, abs=1e-4)
    assert (third / "events.jsonl").stat().st_mtime > (second / "events.jsonl").stat().st_mtime


@slow
@pytest.mark.parametrize("command", ["sbatch", in_sweep("submit")])
@pytest.mark.sweep
def test_stages_run_as_one_job(command, cluster, world, tmp_path):
    arguments = [f"recipe={stages.write_recipe(tmp_path, world)}", ON_CPU, "output_dir=run"]
    if command == "sbatch":
        job = sbatch("", *arguments)
    else:
        job = re.search(r"Submitted job (\d+)", call("submit", *arguments, "hardware.nodes=2").out)[1]
    assert finish(job) == "COMPLETED", [each.read_text() for each in Path().rglob("slurm-*.out")]
    for stage in ("1-sft", "2-grpo", "3-dpo"):
        assert places(f"run/{stage}") == [("node1", 0), ("node2", 0)] and Path("run", stage, "model").is_dir()
    assert metrics("run/3-dpo")[0]["loss"] == pytest.approx(0.6931, abs=1e-4), "its reference is the stage before"


def on_host(cluster, index, command):
    """A shell in a node's network namespace, under a name of its own that nothing resolves."""
    enter = ["ip", "netns", "exec", cluster.namespaces[index], "unshare", "--uts", "--mount"]
    return subprocess.Popen(
        [*enter, "bash", "-c", f"hostname host{index} && {command}"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@slow
def test_without_slurm_the_same_script_runs_on_each_host(cluster, faulty, unbroken):
    call("plan", *faulty, ON_CPU, "hardware.nodes=2", "train.steps=30", "--out", "run")
    hosts = [on_host(cluster, index, f"bash run/torchrun.sh {cluster.head}") for index in (1, 0)]
    outputs = [host.communicate(timeout=TIMEOUT)[0] for host in hosts]
    assert [host.returncode for host in hosts] == [0, 0], outputs
    assert places("run") == [("host0", 0), ("host1", 0)]
    assert curve(Path("run")) == pytest.approx(unbroken, abs=1e-4)


@slow
@pytest.mark.parametrize(
    ("commands", "patience", "told"),
    [
        in_sweep({0: ""}, 15, "1 of 2 nodes did not check in within 15s; these did: host0"),
        in_sweep({1: ""}, 15, "host1 could not reach the head node at 10.213.91.1"),
        # Half of this goes on looking for the file, and torch must be imported in the other half.
        in_sweep({0: "", 1: "mount --bind copy run && "}, 60, "host1 cannot see a file that host0 wrote"),
    ],
    ids=["missing", "unreachable", "not shared"],
)
def test_start_up_faults_name_the_node(commands, patience, told, cluster, faulty):
    call("plan", *faulty, ON_CPU, "hardware.nodes=2", f"hardware.start_timeout={patience}s", "--out", "run")
    shutil.copytree("run", "copy")
    hosts = [
        on_host(cluster, index, f"{before}bash run/torchrun.sh {cluster.head}") for index, before in commands.items()
    ]
    for host in hosts:
        assert told in host.communicate(timeout=patience + 45)[0]
        assert host.returncode == 1
