"""Which build of torch can use which cards and driver.

`python -m launcher.hardware.torch_builds [NAME]` prints pip's arguments for the named build, or for the one that suits
this machine. `make install` runs it before anything is installed, so it needs only the standard library.
"""

import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass

Capability = tuple[int, int]


@dataclass(frozen=True)
class Build:
    """One build of torch, which can say whether it runs on a card and under a driver."""

    version: str
    cuda: str | None
    architectures: tuple[str, ...] = ()
    """As torch lists them: `sm_80` is machine code, and `compute_80` is PTX."""

    @property
    def name(self) -> str:
        return "cu" + self.cuda.replace(".", "") if self.cuda else "cpu"

    @property
    def pip_arguments(self) -> str:
        return f"torch=={self.version}+{self.name} --index-url https://download.pytorch.org/whl/{self.name}"

    def runs_on(self, capability: Capability) -> bool:
        """Machine code runs on later cards of its own generation. The driver compiles PTX for any later card."""
        for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(self.architectures)):
            if (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0]):
                return True
        return False

    def runs_under(self, driver_cuda: int | None) -> bool:
        """A driver serves every release of the CUDA generation that it was made for, and of earlier ones."""
        return driver_cuda is None or driver_cuda >= int((self.cuda or "0").partition(".")[0])


# From the support matrix in PyTorch's RELEASE.md, the preferred first.
DEFAULT = Build("2.13.0", "13.0", ("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"))
BUILDS = (
    DEFAULT,
    Build("2.13.0", "12.6", ("sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90")),
    # The last for Blackwell cards under a driver older than 580.
    Build("2.11.0", "12.8", ("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120")),
    Build("2.13.0", None),
)


def suitable_build(capabilities: Sequence[Capability], driver_cuda: int | None) -> Build | None:
    return next(
        (build for build in BUILDS if build.runs_under(driver_cuda) and all(map(build.runs_on, capabilities))), None
    )


def _nvidia_smi(*options: str) -> str:
    done = subprocess.run(["nvidia-smi", *options], capture_output=True, text=True)
    if done.returncode:
        sys.exit(
            f"nvidia-smi fails: {(done.stdout + done.stderr).strip()}\nMend the driver, or name a build: TORCH=cpu."
        )
    return done.stdout


def _build_for_this_machine() -> Build:
    if shutil.which("nvidia-smi") is None:
        print(
            "No NVIDIA driver is here, so torch's default build is installed. On a login node whose GPU nodes have "
            "V100s or a driver older than 580, use: make install TORCH=cu126",
            file=sys.stderr,
        )
        return DEFAULT
    cards = _nvidia_smi("--query-gpu=compute_cap,driver_version", "--format=csv,noheader")
    found = [tuple(map(int, card)) for card in re.findall(r"(\d+)\.(\d+), *(\d+)", cards)]
    capabilities = sorted((major, minor) for major, minor, _ in found)
    driver = max((row[2] for row in found), default=0)
    driver_cuda = 13 if driver >= 580 else 12 if driver >= 525 else 11
    # Where no build serves them all, the old card beside new ones only drives the display.
    build = suitable_build(capabilities, driver_cuda) or suitable_build(capabilities[-1:], driver_cuda)
    if not (found and build and build.cuda):
        sys.exit(
            f"No build of torch suits these cards (compute capability, driver):\n{cards.strip()}\n"
            "They need capability 5.0 and driver 525, or later. To go without them: make install TORCH=cpu"
        )
    print(f"Installing torch {build.version} for CUDA {build.cuda}, which suits driver {driver}.", file=sys.stderr)
    return build


def main(name: str = "auto") -> None:
    named = {build.name: build for build in BUILDS}
    if name not in ("auto", *named):
        sys.exit(f"TORCH={name} is not a build of torch. Choose from: auto, {', '.join(named)}.")
    build = named.get(name) or _build_for_this_machine()
    # The default is PyPI's, which sites mirror.
    print(f"torch=={build.version}" if name == "auto" and build is DEFAULT else build.pip_arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
