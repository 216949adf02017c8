"""The manifest; and in the sweep, jobs on a real control plane, from a machine that does not see their volume."""

import base64
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from launcher.api.display import Display
from launcher.api.submitting import send
from launcher.check import reference
from launcher.run.folder import RunFolder

from support.commands import ROOT, call, curve, execute, launch, metrics, read_json, refused, wait_until
from support.models import on, train_all

SITE = ["hardware.kubernetes.image=registry.example/launch:1", "hardware.kubernetes.volume=work"]
on_a_cluster = pytest.mark.sweep


def documents(*arguments):
    call("plan", *SITE, *arguments, "--out", "run")
    return {each["kind"]: each for each in yaml.safe_load_all(Path("run/job.k8s.yaml").read_text())}


def test_all_that_a_pod_asks_for_is_derived_or_passed_through():
    site = {"queue": "team", "secrets": "hub", "node_selector": "pool.example/kind=on", "resources": "rdma/ib=1"}
    site |= {"tolerations": "spot=true:NoSchedule,dedicated", "namespace": "ml"}
    given = [f"hardware.kubernetes.{key}={value}" for key, value in site.items()]
    made = documents("recipe=lora_llama8b", "hardware=4nodes_4xa100_40gb", *given)
    job, plan = made["Job"], read_json("run/plan.json")
    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert (job["spec"]["completions"], job["spec"]["parallelism"], job["spec"]["suspend"]) == (4, 4, True)
    assert job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "team"
    limits = container["resources"]["limits"]
    assert (limits["nvidia.com/gpu"], limits["rdma/ib"], container["resources"]["requests"]["cpu"]) == ("4", "1", "16")
    assert int(limits["memory"].removesuffix("Gi")) * 2**30 > plan["host_peak_bytes"] + 4 * 2**30
    assert pod["terminationGracePeriodSeconds"] > plan["step_seconds"]
    assert pod["nodeSelector"] == {"pool.example/kind": "on"}
    assert pod["tolerations"][:2] == [
        {"key": "spot", "operator": "Equal", "value": "true", "effect": "NoSchedule"},
        {"key": "dedicated", "operator": "Exists"},
    ]
    assert container["envFrom"] == [{"secretRef": {"name": "hub"}}]
    assert (pod["subdomain"], made["Service"]["spec"]["clusterIP"]) == (made["Service"]["metadata"]["name"], "None")
    assert any("Gbit/s" in each for each in plan["assumptions"])


def test_code_travels_with_what_it_imports_and_no_token_does(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", token := "hf_" + "a" * 34)
    Path("marks.py").write_text(
        "import json\n\n\ndef right(completions, **_):\n    from near import ONE\n    return [ONE]\n"
    )
    Path("json").mkdir()  # as wandb leaves a folder of its own name
    for name in ("near", "unused"):
        Path(f"{name}.py").write_text("ONE = 1\n")
    sent = documents(
        "recipe=grpo_gsm8k",
        "hardware=1gpu",
        "hardware.gpu_model=h100_80gb",
        "rl.reward=marks.py:right",
        "~rl.pattern",
        "~rl.reward_weights",
    )["ConfigMap"]
    names = zipfile.ZipFile(io.BytesIO(base64.b64decode(sent["binaryData"]["code.zip"]))).namelist()
    order = json.loads(sent["data"]["order.json"])
    assert [Path(name).name for name in names] == ["marks.py", "near.py"]
    assert order["spec"]["rl"]["reward"] == [f"{order['place']}/code/{names[0]}:right"]
    assert token not in Path("run/job.k8s.yaml").read_text()


def test_refusals(world):
    assert "which the pods cannot see" in refused("plan", *world.basics, *SITE, "--out", "run")
    assert "needs hardware.kubernetes.volume" in refused("plan", "recipe=quickstart", SITE[0])
    assert "Use `launch submit`" in refused("recipe=quickstart", *SITE)
    assert "derived from the plan" in refused("plan", "recipe=quickstart", *SITE, "hardware.kubernetes.resources=cpu=2")
    call("plan", "recipe=quickstart", *SITE, "--out", "sent")
    assert "on the volume work" in refused("export", "sent")
    assert "does not see" in refused("resume", "sent", "hardware=cpu")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Two nodes with three made-up GPUs each. Only `kubectl` reaches it."""
    folder = tmp_path_factory.mktemp("cluster")
    if not (shutil.which("kube-apiserver") and os.getuid() == 0):
        pytest.skip("it needs root, and conda-forge's kubernetes-server, kubernetes-client and etcd on the PATH")
    for name in ("state", "volume", "mount", "bin"):
        (folder / name).mkdir()
    support = ROOT / "tests/support"
    command = [support / "kubernetes-cluster", "2", "3", sys.executable, support / "kubelet.py", folder / "state"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process, pytest.MonkeyPatch.context() as patch:
        try:
            pid, config = process.stdout.readline().split()
            entering = f'exec nsenter --net=/proc/{pid}/ns/net {shutil.which("kubectl")} "$@"'
            (folder / "bin/kubectl").write_text(
                f"#!/bin/sh\nexport KUBECONFIG={config} KUBECACHEDIR={folder}/cache\n{entering}\n"
            )
            (folder / "bin/kubectl").chmod(0o755)
            patch.setenv("PATH", str(folder / "bin"), prepend=os.pathsep)
            for name, mode in (("work", "ReadWriteMany"), ("disk", "ReadWriteOnce")):
                shared = {"accessModes": [mode], "storageClassName": ""}
                volume = {"capacity": {"storage": "1Ti"}, "hostPath": {"path": str(folder / "volume")}, **shared}
                claim = {"resources": {"requests": {"storage": "1Ti"}}, "volumeName": name, **shared}
                for kind, spec in (("PersistentVolume", volume), ("PersistentVolumeClaim", claim)):
                    metadata = {"name": name, "annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
                    item = {"apiVersion": "v1", "kind": kind, "metadata": metadata, "spec": spec}
                    execute("kubectl", "create", "--filename=-", input=json.dumps(item))
            site = [*SITE, f"hardware.kubernetes.mount={folder / 'mount'}", "hardware.device_type=cpu"]
            yield SimpleNamespace(site=site, state=folder / "state", volume=folder / "volume", mount=folder / "mount")
        finally:
            (folder / "state/end").touch()


def status(run="run"):
    return json.loads(call("status", run, "--json").out)


def ended(run="run"):
    wait_until(lambda: status(run)["state"] not in ("queued", "running") or time.sleep(3), 900)
    return status(run)


def name_of(run="run"):
    return read_json(f"{run}/status.json")["job"].rpartition("/")[2]


def pods(run="run"):
    found = json.loads(execute("kubectl", "get", "pods", f"--selector=launch/run={name_of(run)}", "--output=json").out)
    return sorted(each["metadata"]["name"] for each in found["items"])


@on_a_cluster
def test_two_pods_of_three_ranks_give_the_one_process_losses(cluster, world):
    shutil.copytree(world.folder, cluster.volume / "world", ignore=shutil.ignore_patterns("cache"))
    shutil.copytree(world.model, cluster.mount / "world/llama", ignore=shutil.ignore_patterns("*.safetensors"))
    job = [f"model.name={cluster.mount}/world/llama", f"data.path={cluster.mount}/world/train.jsonl", "eval.size=0"]
    job += [*reference.SETTINGS, "method=full", "strategy=fsdp", "hardware.nodes=2", "hardware.devices_per_node=3"]
    launch("submit", *job, *cluster.site, "output_dir=run")
    found, there = ended(), cluster.volume / "runs" / name_of()
    assert (found["state"], found["step"], found["failure"]) == ("finished", 6, None)
    assert curve(there) == pytest.approx(curve(reference.fine_tune(world.model, world.rows)[1]), abs=1e-4)
    places = [(each["host"], each["local_rank"]) for each in read_json(there / "placement.json")]
    assert places == [(f"{name_of()}-{pod}", rank) for pod in range(2) for rank in range(3)]
    assert "Finished 6 steps" in launch("logs", "run").out
    assert "has finished" in launch("resume", "run").out


@on_a_cluster
@pytest.mark.parametrize(
    ("ranks", "pod", "how"), [(3, 1, "evicted"), (1, 0, "evicted"), (1, 1, "killed"), (1, 0, "killed")]
)
def test_a_pod_goes_in_mid_run_and_the_result_is_the_same(ranks, pod, how, cluster, faulty):
    (hold := cluster.volume / "hold").touch()
    job = [
        *faulty,
        "strategy=fsdp",
        "hardware.nodes=2",
        f"hardware.devices_per_node={ranks}",
        "checkpoint.every=2steps",
    ]
    launch("submit", *job, f"task.args.hold={cluster.mount}/hold", *cluster.site, "output_dir=run")
    there = cluster.volume / "runs" / name_of()
    wait_until(lambda: (there / "checkpoints/step-2").exists(), 900)
    first = pods()
    if how == "evicted":
        eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": first[pod]}})
        execute(
            "kubectl",
            "create",
            f"--raw=/api/v1/namespaces/default/pods/{first[pod]}/eviction",
            "--filename=-",
            input=eviction,
        )
        wait_until(lambda: (there / "checkpoints/step-3").exists())
    else:
        (cluster.state / first[pod] / "killed").touch()
        os.kill(int((cluster.state / first[pod] / "pid").read_text()), signal.SIGKILL)
        wait_until(lambda: pods() != first)  # or its workers, which take a moment to die, could train on
    hold.unlink()
    assert (ended()["state"], status()["failure"]) == ("finished", None)
    assert f"Going on from step {3 if how == 'evicted' else 2}" in (there / "events.jsonl").read_text()
    assert first[1 - pod] in pods(), "the other pod kept its node"
    train_all(Path(), {"alone": [*faulty, *on("single")]})
    assert curve(there) == pytest.approx(curve(Path("alone")), abs=1e-5)


@on_a_cluster
def test_stop_and_resume_from_afar(cluster, faulty):
    (hold := cluster.volume / "hold").touch()
    launch("submit", *faulty, f"task.args.hold={cluster.mount}/hold", *cluster.site, "output_dir=run")
    there = cluster.volume / "runs" / name_of()
    wait_until(lambda: len(metrics(there)) == 2)
    assert "The run is stopped at step 3" in launch("stop", "run").out
    hold.unlink()
    launch("resume", "run", "train.lr=0.5")
    assert "--allow-changes" in ended()["failure"]
    launch("resume", "run", "train.lr=0.01", "hardware.devices_per_node=2")
    assert ended()["state"] == "finished"
    train_all(Path(), {"alone": [*faulty, *on("single")]})
    assert curve(there) == pytest.approx(curve(Path("alone")), abs=1e-5)
    execute("kubectl", "delete", "job", name_of(), "--cascade=foreground")
    wait_until(lambda: name_of() not in execute("kubectl", "get", "configmaps,services").out)
    assert status()["state"] == "finished"


@on_a_cluster
def test_stages_run_as_one_job(cluster, world):
    shutil.copytree(world.folder, cluster.volume / "stages", ignore=shutil.ignore_patterns("cache"))
    shutil.copytree(world.model, cluster.mount / "stages/llama")
    stages = {"sft": {"objective": "sft"}, "dpo": {"objective": "dpo"}}
    recipe = {
        "model": {"name": f"{cluster.mount}/stages/llama"},
        "data": {"path": f"{cluster.mount}/stages/train.jsonl"},
    }
    Path("two.yaml").write_text(yaml.safe_dump(recipe | {"train": {"steps": 2}, "stages": stages}, sort_keys=False))
    launch("submit", "recipe=two.yaml", *cluster.site, "output_dir=run")
    assert (ended()["state"], status()["failure"]) == ("finished", None)
    assert (cluster.volume / "runs" / name_of() / "2-dpo/model/adapter_config.json").exists()


@on_a_cluster
@pytest.mark.parametrize(
    ("setting", "told"),
    [
        ("hardware.host_ram_gib=2", "To try it anyway"),
        ("task.args.fault=error", "the task broke, with [secret] in its message"),
        ("version", "the job was planned by launch 9.9"),
    ],
)
def test_a_refusal_or_an_error_fails_the_job_at_once_with_our_report(setting, told, cluster, faulty):
    execute("kubectl", "create", "secret", "generic", "hub", "--from-literal=HF_TOKEN=long-enough-to-hide", expect=None)
    job = [*faulty, *cluster.site, "hardware.nodes=2", "hardware.kubernetes.secrets=hub"]
    call("plan", *job, *([setting] if setting.startswith("task") else []), "--out", "run")
    text = (file := Path("run/job.k8s.yaml")).read_text()
    edits = {
        "version": ('value: "0.', 'value: "9.9.'),
        "hardware.host_ram_gib=2": ('host_ram_gib\\":null', 'host_ram_gib\\":1'),
    }
    file.write_text(text.replace(*edits.get(setting, ("", ""))))  # what only the pods can find out
    send(RunFolder(Path("run")), None, Display())
    found = ended()
    assert (found["state"], told in found["failure"]) == ("failed", True), found["failure"]
    assert len(list(cluster.state.glob(f"{name_of()}-*"))) == 2, "no pod was tried again"


@on_a_cluster
def test_a_job_that_cannot_start_is_explained_or_refused(cluster):
    job = ["recipe=lora_llama8b", "hardware=8gpu", *SITE]
    assert "is ReadWriteOnce" in refused("submit", *job, "hardware.nodes=2", "hardware.kubernetes.volume=disk")
    assert "has no secret nonesuch" in refused("submit", *job, "hardware.kubernetes.secrets=nonesuch")
    passed_through = [
        "hardware.kubernetes.tolerations=spot=yes:NoSchedule",
        "hardware.kubernetes.annotations=a.example/b=on",
    ]
    call("submit", *job, *passed_through, "output_dir=run")
    wait_until(lambda: "Insufficient nvidia.com/gpu" in status()["job"])
    assert "Cancelled job" in call("stop", "run").out
    assert (pods(), status()["state"]) == ([], "stopped")
