"""`checkpoint.copy_to`, on a folder and in the sweep on a real S3 server; and the task for SkyPilot."""

import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from safetensors.torch import load_file

from launcher.check.batch import run_together
from launcher.run.store import Store

from support.commands import call, curve, execute, launch, metrics, refused, start, wait_until, write_only
from support.models import on, train_all

slow = pytest.mark.slow


def weights(run):
    (file,) = Path(run, "model").glob("*.safetensors")
    return load_file(file)


@slow
def test_a_run_goes_on_from_the_newest_whole_copy_and_no_other_run_takes_its_place(faulty):
    store = Path("store").absolute()
    job = [*faulty, *on("single"), "checkpoint.every=2steps", f"checkpoint.copy_to=file://{store}"]
    train_all(Path(), {"run": job})
    assert sorted(each.parent.name for each in store.glob("checkpoints/*/checkpoint.json")) == ["step-4", "step-6"]
    assert "has finished" in call("resume", f"file://{store}", "output_dir=whole").out
    torch.testing.assert_close(weights("whole"), weights("run"), atol=0, rtol=0)

    (store / "checkpoints/step-6/checkpoint.json").unlink()  # as if its upload had been cut off
    write_only("resume", f"file://{store}", "output_dir=again", *on("fsdp"))
    write_only(*job, "output_dir=other")
    write_only(*job, "checkpoint.copy_to=file:///dev/null/run", "output_dir=nowhere")
    run_together([Path(name).absolute() for name in ("again", "other", "nowhere")])
    assert "Going on from step 4" in Path("again/events.jsonl").read_text()
    assert curve(Path("again")) == pytest.approx(curve(Path("run")), abs=1e-5)
    assert "holds another run" in Path("other/error.txt").read_text()
    assert "checkpoint.copy_to: cannot use" in Path("nowhere/error.txt").read_text()
    assert not Path("nowhere/metrics.jsonl").exists()


@slow
@pytest.mark.sweep
def test_an_outage_warns_and_the_copy_catches_up(faulty, hold):
    store = Path("disk/store").absolute()
    process = start(
        *faulty, "hardware=cpu", f"task.args.hold={hold}", f"checkpoint.copy_to=file://{store}", "output_dir=run"
    )
    wait_until(lambda: len(metrics("run")) == 2)
    Path("disk").rename("away")
    Path("disk").touch()
    hold.unlink()
    told = " ".join(process.communicate()[0].split())
    assert (process.returncode, told.count("has fallen behind"), "is behind. Keep" in told) == (0, 1, True)
    Path("disk").unlink()
    Path("away").rename("disk")
    assert "is whole" in call("resume", "run").out
    assert (store / "model/.whole").exists()


@slow
@pytest.mark.sweep
def test_stages_go_on_from_their_copy(world):
    recipe = {"train": {"steps": 2}, "stages": {"sft": {"objective": "sft"}, "dpo": {"objective": "dpo"}}}
    Path("two.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
    job = ["recipe=two.yaml", *world.basics, "hardware=cpu", f"checkpoint.copy_to=file://{Path('store').absolute()}"]
    launch(*job, "output_dir=run", "--or-resume")
    wanted = weights("run/2-dpo")
    for folder in ("run", "store/2-dpo/checkpoints"):
        shutil.rmtree(folder)
    assert "Training for 2 steps" in launch(*job, "output_dir=run", "--or-resume").out
    torch.testing.assert_close(weights("run/2-dpo"), wanted, atol=0, rtol=0)


def free_ports(count):
    servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in servers]
    for each in servers:
        each.close()
    return ports


@pytest.fixture
def bucket(monkeypatch):
    s3fs = pytest.importorskip("s3fs")
    if not shutil.which("weed"):
        pytest.skip("it needs conda-forge's seaweedfs on the PATH")
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    settings = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}", "AWS_EC2_METADATA_DISABLED": "true"}
    settings |= {
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "a-test-key-for-loopback",
        "no_proxy": "127.0.0.1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    Path("weed").mkdir()
    command = [
        "weed",
        "server",
        "-s3",
        "-dir=weed",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.volumeSizeLimitMB=256",
    ]
    command += [*(f"-{name}={port}" for name, port in ports.items()), "-master.telemetry=false", "-s3.port.iceberg=0"]

    def is_ready():
        with suppress(Exception):
            (files := s3fs.S3FileSystem(skip_instance_cache=True)).makedirs("runs", exist_ok=True)
            return files.pipe_file("runs/ready", b"yes") or files.exists("runs/ready")

    with Path("weed.log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            wait_until(lambda: is_ready() or server.poll() is not None, 120)
            assert server.poll() is None, Path("weed.log").read_text()[-2000:]
            yield s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
        finally:
            server.kill()


@slow
@pytest.mark.sweep
@pytest.mark.cold
def test_killed_in_an_upload_to_s3_with_its_folder_gone_it_ends_the_same(bucket, faulty):
    job = [*faulty, "task.args.width=2500", "train.lr=1e-4", "hardware=cpu"]  # 150 MB a checkpoint
    copying = ["checkpoint.copy_to=s3://runs/one", "checkpoint.every=2steps", "task.args.pause=8"]
    process = start(*job, *copying, "output_dir=run")
    wait_until(lambda: bucket.find("runs/one/checkpoints/step-4"))
    for each in psutil.Process(process.pid).children(recursive=True)[::-1]:
        each.kill()
    process.kill()
    process.communicate()
    assert Store("s3://runs/one").newest_step() == 2, "step 4 was on its way"
    shutil.rmtree("run")
    told = launch("resume", "s3://runs/one").out
    assert ("Going on from step 2" in told, "is whole" in told) == (True, True)
    launch(*job, "output_dir=unbroken")
    assert curve(Path("run")) == curve(Path("unbroken"))
    call("resume", "s3://runs/one", "output_dir=fetched")
    torch.testing.assert_close(weights("fetched"), weights("unbroken"), atol=0, rtol=0)


def test_refusals(faulty):
    assert "cannot use nonesuch://a" in refused(*faulty, "hardware=cpu", "checkpoint.copy_to=nonesuch://a")
    assert "holds a token or password" in refused("plan", *faulty, "checkpoint.copy_to=ftp://me:word@localhost/a")
    assert "holds no run" in refused("resume", f"file://{Path.cwd()}")


def test_the_task_for_skypilot_has_the_plans_machine_and_the_users_files():
    Path("my rows.jsonl").write_text('{"prompt": "a", "response": "b"}\n')
    job = ["plan", "recipe=lora_llama8b", "data.path=my rows.jsonl", "hardware=2gpu", "--skypilot", "--out"]
    assert "with checkpoint.copy_to" in refused(*job, "none")
    call(*job, "run", "hardware.gpu_model=h100_80gb", "checkpoint.copy_to=s3://bucket/run")
    task = yaml.safe_load(Path("run/task.sky.yaml").read_text())
    assert task["resources"]["accelerators"] == "H100:2"
    assert str(Path("my rows.jsonl").absolute()) in task["file_mounts"]
    assert all(Path(source).exists() for source in task["file_mounts"].values())
    execute(Path(sys.executable).with_name("shellcheck"), "--shell=bash", "-", input=task["setup"] + task["run"])
