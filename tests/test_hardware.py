"""The inventory: cards as NVML and CUDA_VISIBLE_DEVICES show them, and the host's limits."""

import pytest

from launcher.hardware import host
from launcher.hardware.cards import recognise
from launcher.hardware.inventory import take_inventory
from launcher.spec.schema import Hardware

from support.commands import plan, refused
from support.fake_nvml import GIB, card, install


def here(**keys):
    return take_inventory(Hardware(**keys), to_run_here=True)


@pytest.mark.parametrize("count", [0, 1])
def test_two_gpus_are_refused_where_there_are_fewer(count, monkeypatch):
    install(monkeypatch, [card() for _ in range(count)])
    assert f"asks for 2 GPUs, and this machine shows {count} GPU" in refused("recipe=quickstart", "hardware=2gpu")


def test_auto_uses_every_gpu_and_says_so_when_there_is_none(monkeypatch):
    install(monkeypatch, [card(), card(), card()])
    assert (here().device_type, here().world_size) == ("cuda", 3)
    install(monkeypatch, [])
    assert here().device_type == "cpu"
    assert "No GPU is visible" in here().warnings[0]


def test_free_memory_counts_and_the_busy_card_is_passed_over(monkeypatch):
    install(monkeypatch, [card(free_gib=3), card(free_gib=30), card(free_gib=39)])
    assert [(each.index, each.free_bytes) for each in here(devices_per_node=2).cards] == [
        ("1", 30 * GIB),
        ("2", 39 * GIB),
    ]


@pytest.mark.parametrize(
    ("setting", "indices"), [("2,0", ["2", "0"]), ("GPU-1111", ["1"]), ("GPU-2222-card, 0", ["2", "0"]), ("", [])]
)
def test_cuda_visible_devices(setting, indices, monkeypatch):
    install(monkeypatch, [card(), card(), card()])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert [each.index for each in here().cards] == indices


@pytest.mark.parametrize("setting", ["0,7", "0,0", "GPU-", "GPU-9999"])
def test_cuda_visible_devices_that_names_no_card(setting, monkeypatch):
    install(monkeypatch, [card(), card()])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert "does not name one more card" in refused("recipe=quickstart")


def test_workers_are_pinned_to_cards_by_uuid(monkeypatch, world):
    install(monkeypatch, [card(), card(), card()])
    planned = plan(*world.basics, "hardware.gpu_ids=2,0")
    assert planned["environment"]["CUDA_VISIBLE_DEVICES"] == "GPU-2222-card,GPU-0000-card"
    assert [rank["gpu_index"] for rank in planned["ranks"]] == ["2", "0"]


def test_mig(monkeypatch):
    slices = [card("NVIDIA A100-SXM4-40GB MIG 1g.5gb", 4.7), card("NVIDIA A100-SXM4-40GB MIG 3g.20gb", 19.5)]
    install(monkeypatch, [card(instances=slices)])
    assert [each.index for each in here().cards] == ["0:0"]
    assert "NCCL does not support" in refused("recipe=quickstart", "hardware=2gpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-0100-slice")
    assert [each.free_bytes for each in here().cards] == [19.5 * GIB]


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("NVIDIA A100-SXM4-80GB", "a100_80gb"),
        ("NVIDIA GeForce RTX 3080 Ti", "rtx_3080ti"),
        ("NVIDIA GeForce RTX 3080", "rtx_3080"),
        ("NVIDIA H100 80GB HBM3", "h100_80gb"),
        ("NVIDIA A10G", "a10g"),
        ("Tesla T4", "t4"),
        ("Quadro P400", None),
    ],
)
def test_cards_are_recognised_by_name(name, key):
    assert recognise(name) == key


def test_keys_that_disagree():
    assert "hardware.devices_per_node says 2, hardware.gpu_ids says 3" in refused(
        "plan", "recipe=quickstart", "hardware=2gpu", "hardware.gpu_ids=0,1,2"
    )
    assert "a100_80gb" in refused("plan", "recipe=quickstart", "hardware.gpu_model=a100_80g")
    assert "that can be planned" in refused("plan", "recipe=quickstart", "hardware=8gpu", "hardware.nodes=99999")


@pytest.mark.parametrize("version", [1, 2])
def test_cgroup_limits(version, tmp_path, monkeypatch):
    files = {
        1: {
            "own": "4:memory:/job/step\n3:cpu,cpuacct:/job",
            "memory/job/memory.limit_in_bytes": GIB,
            "memory/job/memory.stat": f"total_rss {GIB // 4}",
            "cpu/job/cpu.cfs_quota_us": 100,
            "cpu/job/cpu.cfs_period_us": 100,
        },
        2: {
            "own": "0::/job/step",
            "job/step/memory.max": "max",
            "job/memory.max": GIB,
            "job/memory.stat": f"anon {GIB // 4}\nfile 9",
            "job/cpu.max": "100 100",
        },
    }
    for name, content in files[version].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    monkeypatch.setattr(host, "OWN_CGROUP", tmp_path / "own")
    own = host.psutil.Process().memory_info()
    assert host.free_ram() - (own.rss - own.shared) == pytest.approx(0.75 * GIB, rel=0.01)
    assert host.usable_cores() == 1


def test_slurms_memory_limit(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "512")
    assert host.free_ram() == GIB // 2
