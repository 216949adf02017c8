"""What a running job asked Slurm for, read from the controller.

The job's own environment cannot say: it lacks what was left to the site's defaults, and keeps the variables of any job
that it was submitted from.
"""

import re
from dataclasses import dataclass

from launcher.spec.schema import Hardware

# What a job gets that left them open.
_CORES_PER_NODE, _CORES_PER_GPU, _BYTES_PER_CORE = 8, 4, 4 * 2**30
_SITE_DEFAULT_CORES = 2  # one core, with its second thread
_UNITS = {"K": 2**10, "": 2**20, "M": 2**20, "G": 2**30, "T": 2**40}
_CARRIED_OVER = {
    "JobName": "job-name",
    "Partition": "partition",
    "Account": "account",
    "QOS": "qos",
    "TimeLimit": "time",
    "Features": "constraint",
    "Reservation": "reservation",
    "ReqNodeList": "nodelist",
    "ExcNodeList": "exclude",
    "MailUser": "mail-user",
    "MailType": "mail-type",
    "Comment": "comment",
    "WorkDir": "chdir",
}
_GPU_REQUESTS = {"TresPerNode": "gpus-per-node", "TresPerJob": "gpus", "TresPerSocket": "gpus-per-socket"}
_TO_THE_LINES_END = ("JobName", "Comment", "WorkDir", "StdOut", "StdErr")  # they may hold spaces


@dataclass(frozen=True)
class JobRequest:
    """The resources of one job, and the sbatch options that would ask for them again."""

    text: str
    """From `scontrol show job --details`."""

    def field(self, name: str) -> str:
        value = ".*" if name in _TO_THE_LINES_END else r"\S*"
        found = re.search(rf"(?:^|\s){re.escape(name)}=({value})", self.text)
        return "" if found is None or found[1] == "(null)" else found[1].strip()

    def _gpu_request(self, name: str) -> str:
        """As in `a100:2`. Slurm spells it `gres:gpu:a100:2` or `gres/gpu:a100=2`, by version, and leaves out a 1."""
        found = re.search(r"gpu\b[:=]?([^,]*)", self.field(name))
        count = found[1].replace("=", ":") if found else ""
        return count if not found or count.rpartition(":")[2].isdigit() else f"{count}:1".lstrip(":")

    def _bytes(self, name: str) -> int:
        found = re.search(r"([\d.]+)([KMGT]?)$", self.field(name))
        return int(float(found[1]) * _UNITS[found[2]]) if found else 0

    @property
    def gpus(self) -> int:
        """On all nodes together."""
        return sum(map(int, re.findall(r"gpu(?::[^:,]+)?:(\d+)(?![^,(])", self.field("JOB_GRES"))))

    @property
    def nodes(self) -> int:
        return int(self.field("NumNodes").partition("-")[0])

    def ram_bytes(self, cpus: int, gpus: int) -> int | None:
        """The limit on a node with that many of each."""
        limits = (self._bytes("MemPerTres") * gpus, self._bytes("MinMemoryNode"), self._bytes("MinMemoryCPU") * cpus)
        return next(filter(None, limits), None)

    def step_options(self) -> list[str]:
        """For srun, so that one task on each node gets the job's GPUs.

        A step inherits a request for each node or for the job. One for each task would leave it with one task's, and
        GPUs that only come with --exclusive it would not get at all.
        """
        inherits = any(map(self._gpu_request, _GPU_REQUESTS)) and not self._gpu_request("TresPerTask")
        return [f"--gpus={self.gpus}"] if self.gpus and not inherits else []

    def shortage(self, hardware: Hardware) -> str | None:
        """What the job left to the site's defaults, and cannot train without."""
        if not self.gpus and hardware.device_type != "cpu":
            return "asked for no GPU"
        one_core = int(self.field("NumCPUs")) <= _SITE_DEFAULT_CORES * self.nodes and self.field("CPUs/Task") == "1"
        left_open = not self.field("CpusPerTres") and not self._gpu_request("TresPerTask")
        if one_core and left_open and self._bytes("MinMemoryCPU"):
            return "asked for no CPUs, and so has the RAM of one core"
        return None

    def fuller(self, hardware: Hardware) -> tuple[list[str], list[str]]:
        """sbatch's options for the job that can train: the resources, and what is carried over."""
        nodes = self.nodes if hardware.nodes == "auto" else hardware.nodes
        asked = [f"--{option}={count}" for name, option in _GPU_REQUESTS.items() if (count := self._gpu_request(name))]
        per_node = -(-self.gpus // self.nodes) or (
            1 if hardware.devices_per_node == "auto" else hardware.devices_per_node
        )
        gres = ":".join(filter(None, ("gpu", hardware.slurm.gpu_type, str(per_node))))
        cores = max(_CORES_PER_NODE, _CORES_PER_GPU * per_node, int(self.field("CPUs/Task")))
        ram = max(self.ram_bytes(cores, per_node) or 0, _CORES_PER_NODE * _BYTES_PER_CORE)
        if not asked and hardware.device_type != "cpu":
            asked = [f"--gres={gres}"]
        resources = [f"--nodes={nodes}", *asked, "--ntasks-per-node=1"]
        resources += [f"--cpus-per-task={cores}", f"--mem={ram // 2**20}M"]
        carried = [f"--{option}={value}" for name, option in _CARRIED_OVER.items() if (value := self.field(name))]
        logs = {"output": self.field("StdOut"), "error": self.field("StdErr")}
        return resources, carried + [f"--{option}={path.replace('%', '%%')}" for option, path in logs.items() if path]
