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
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA GeForce RTX 3060 Ti", None),
        ("NVIDIA GeForce RTX 4080 SUPER", None),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtx_pro_6000"),
        ("NVIDIA RTX 6000 Ada Generation", "rtx_6000_ada"),
        ("NVIDIA A100 80GB PCIe", "a100_80gb"),
        ("Tesla V100-SXM2-32GB", "v100_32gb"),
        ("Tesla V100-PCIE-16GB", "v100_pcie_16gb"),
        ("NVIDIA H100 PCIe", "h100_pcie"),
        ("NVIDIA H100 NVL", "h100_nvl"),
        ("NVIDIA GH200 480GB", "gh200_96gb"),
        ("NVIDIA GH200 144G HBM3e", "gh200_141gb"),
        ("NVIDIA L40", "l40"),
        ("NVIDIA GB200", "gb200"),
        ("NVIDIA B300 SXM6 AC", "b300"),
        ("NVIDIA GB10", "gb10"),
        ("NVIDIA H200 NVL", "h200_nvl"),
        ("NVIDIA H800", "h800"),
        ("NVIDIA H20", "h20"),
        ("NVIDIA H100", "h100_96gb"),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "rtx_pro_6000_max_q"),
    ],
)
def test_cards_are_recognised_by_name(name, key):
    assert recognise(name) == key


def test_cards_outside_the_catalogue_share_the_work_by_their_cores(monkeypatch, faulty):
    cards = [
        card("NVIDIA GeForce RTX 3060 Ti", 7.5, (8, 6), cores=4864),
        card("NVIDIA GeForce RTX 3090", 23, cores=10496),
    ]
    install(monkeypatch, cards)
    planned = plan(*faulty)
    assert [rank["capacity_bytes"] for rank in planned["ranks"]] == [7.5 * GIB, 23 * GIB]
    assert planned["ranks"][0]["share"] == pytest.approx(4864 / (4864 + 10496))
    assert "shares by their cores and clocks" in " ".join(planned["warnings"])


def test_unified_memory_is_counted_once(monkeypatch, faulty):
    install(monkeypatch, [card("NVIDIA GB10", None, (12, 1))])
    planned = plan(*faulty, "hardware.host_ram_gib=6")
    assert planned["ranks"][0]["capacity_bytes"] + planned["host_peak_bytes"] == 6 * GIB
    assert "shares the host's RAM" in " ".join(planned["warnings"])


@pytest.mark.parametrize(
    "small",
    [card("NVIDIA T400 4GB", 3.5, (7, 5), cores=384), card("NVIDIA GeForce GTX 1080 Ti", 10.5, (6, 1), cores=900)],
)
def test_auto_leaves_out_a_display_card_unless_it_is_named(small, monkeypatch):
    install(monkeypatch, [small, *(card("NVIDIA GeForce RTX 4090", 23.5, (8, 9), cores=16384) for _ in range(2))])
    assert [each.index for each in here().cards] == ["1", "2"]
    assert f"GPU 0 ({small.name}" in here().warnings[0]
    assert [each.index for each in here(gpu_ids=(0, 1)).cards] == ["0", "1"]


def test_auto_keeps_unequal_cards_that_are_all_of_use(monkeypatch):
    install(monkeypatch, [card(f"NVIDIA GeForce RTX {name}", gib) for name, gib in (("3070", 6.8), ("3080 Ti", 11.7))])
    assert (here().world_size, here().warnings) == (2, ())


def test_expandable_segments_are_off_on_wsl(monkeypatch, faulty):
    install(monkeypatch, [card()])
    assert plan(*faulty)["environment"]["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:True"
    monkeypatch.setattr(host.platform, "release", lambda: "6.6.87.2-microsoft-standard-WSL2")
    assert plan(*faulty)["environment"]["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:False"


def test_small_shared_memory_is_found_before_the_start(monkeypatch, faulty):
    install(monkeypatch, [card() for _ in range(4)])
    monkeypatch.setattr(host, "free_shared_memory", lambda: 64 * 2**20)
    assert "/dev/shm has 64.0 MiB free, too little for NCCL between 4 GPUs" in refused("plan", *faulty)
    assert "--shm-size" in plan(*faulty, "hardware=2gpu")["warnings"][0]
    assert (
        plan(*faulty, "hardware=1gpu")["warnings"] == plan(*faulty, "hardware.env.NCCL_SHM_DISABLE=1")["warnings"] == []
    )


def test_wrong_network_interface_is_named(faulty):
    told = refused(*faulty, "hardware=2cpu", "hardware.network_interface=ib7")
    assert "has no network interface ib7" in told
    assert "one of lo" in told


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


def test_a_familys_name_leads_to_its_cards_and_amd_to_what_is_supported():
    job = ["plan", "recipe=quickstart", "hardware=1gpu"]
    assert "Choose from: h100_80gb, " in refused(*job, "hardware.gpu_model=h100")
    assert "trains on NVIDIA cards and on CPUs" in refused(*job, "hardware.gpu_model=MI300X")
