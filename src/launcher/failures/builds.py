"""Cards, drivers, compilers, and packages that were built for something else."""

from launcher.failures.cause import Cause, Role

_ASK_THE_DOCTOR = "Run `launch doctor` on that node. It checks the driver, and names the torch build that suits it."

CAUSES = (
    Cause(
        "driver-too-old",
        r"NVIDIA driver on your system is too old|CUDA driver version is insufficient",
        "The NVIDIA driver is older than this build of torch needs, so torch sees no GPU.",
        "Install a torch that is built for the driver's CUDA version, or update the driver.",
        fix_here=_ASK_THE_DOCTOR,
        in_warning=True,
    ),
    Cause(
        "driver-mismatch",
        r"[Dd]river/library version mismatch|Error 80[34]:",
        "The NVIDIA kernel driver and its libraries are of different versions, as after an update without a reboot.",
        "Reboot, or update the driver. In a container, take any CUDA compat folder out of LD_LIBRARY_PATH.",
        in_warning=True,
    ),
    Cause(
        "fabric-manager",
        r"802:? '?system not yet initialized",
        "The NVSwitch fabric is not up.",
        "Start nvidia-fabricmanager, of exactly the driver's version.",
        in_warning=True,
    ),
    Cause(
        "card-not-in-build",
        r"no kernel image is available|is not compatible with the current PyTorch installation",
        "This build of torch, or of an extension such as bitsandbytes, has no code for the card.",
        "Install a build for its compute capability; for RTX 50 and B200 cards, one for CUDA 12.8 or later.",
        fix_here=_ASK_THE_DOCTOR,
        in_warning=True,
    ),
    Cause(
        "card-lacks-feature",
        r"doesn't support bf16|Bfloat16 is only supported on GPUs|tf32 requires Ampere"
        r"|FlashAttention only supports Ampere",
        "bf16, TF32 and FlashAttention need a card of compute capability 8.0 or more, and torch sees none.",
        "On an older card, use fp16 and SDPA attention. On a newer one, check torch.cuda.is_available().",
    ),
    Cause(
        "no-gpu-visible",
        r"no GPUs found|No CUDA GPUs are available|Found no NVIDIA driver|Torch not compiled with CUDA enabled"
        r"|doesn't have NCCL built in",
        "torch sees no GPU: it is a CPU build, or the job or container was given no card.",
        "Check nvidia-smi, CUDA_VISIBLE_DEVICES and torch.version.cuda inside the job. Ask for a card (--gpus in "
        "Docker and Slurm), or install a CUDA build.",
        fix_here=_ASK_THE_DOCTOR,
    ),
    Cause(
        "gpu-fault",
        r"uncorrectable (ECC|NVLink) error|fallen off the bus|GPU is lost",
        "A GPU has a hardware fault.",
        "Exclude this node, resume from a checkpoint, and give its admins `nvidia-smi -q` and dmesg.",
        fix_here="Resume on other cards, and give this node's admins `nvidia-smi -q` and dmesg.",
    ),
    Cause(
        "gpu-busy",
        r"CUDA-capable device.* (is/are|are) busy or unavailable",
        "The card is in exclusive mode and taken, or has not recovered from a crash.",
        "Look in nvidia-smi for another process, and give each rank its own card.",
        fix_here="Look in nvidia-smi for another process. End it, or resume on other cards with hardware.gpu_ids.",
    ),
    Cause(
        "bitsandbytes-build",
        r"CUDA Setup failed despite|bitsandbytes was compiled without GPU support|Configured CUDA binary not found"
        r"|not available in CPU-only version of bitsandbytes",
        "bitsandbytes loaded its CPU library: it sees no GPU, or has no library for this CUDA version.",
        "Check torch.cuda.is_available(), upgrade bitsandbytes, and run `python -m bitsandbytes`.",
        in_warning=True,
    ),
    Cause(
        "toolkit-mismatch",
        # Without the comma, DeepSpeed goes on to say that it accepts the two.
        r"Installed CUDA version [\d.]+ does not match the version torch was compiled with [\d.]+(,|$)"
        r"|detected CUDA version \(.*\) mismatches",
        "An extension is compiled with the system's CUDA toolkit, which is not the version that torch was built for.",
        "Point CUDA_HOME at a matching toolkit. If only the minor version differs, DS_SKIP_CUDA_CHECK=1 may do.",
    ),
    Cause(
        "no-toolkit",
        r"CUDA_HOME (does not exist|environment variable is not set)|nvcc: (command )?not found",
        "An extension has to be compiled, and there is no CUDA toolkit with nvcc.",
        "Install or load one of torch's CUDA version, and set CUDA_HOME.",
    ),
    Cause(
        "no-build-tools",
        r"Failed to find C compiler|Ninja is required to load|fatal error: Python\.h: No such file"
        r"|ld: cannot find -lcu(da|dart|blas|rand)",
        "A kernel has to be compiled, and a tool, a header or a library for that is missing.",
        "Install gcc, g++, ninja and python3-dev on every node, and put $CUDA_HOME/lib64 on LIBRARY_PATH.",
        in_warning=True,
    ),
    Cause(
        "extension-build-failed",
        r"Error building extension '\w+'|'DeepSpeedCPUAdam' object has no attribute 'ds_opt_adam'",
        "An extension such as DeepSpeed's Adam failed to compile on first use.",
        "Read the compiler's first error. Match the toolkit and gcc to torch, and clear ~/.cache/torch_extensions.",
        role=Role.SYMPTOM,
    ),
    Cause(
        "stale-build-lock",
        r"torch/utils/file_baton\.py\", line \d+, in wait",
        "The run waited for a lock file that an earlier, killed build left behind.",
        "Delete the folder ~/.cache/torch_extensions, and start again.",
    ),
    Cause(
        "binary-mismatch",
        r"\.so[\d.]*: undefined symbol|version `(GLIBCX*|CXXABI)_[\d.]+' not found"
        r"|operator torchvision::nms does not exist",
        "A compiled package was built against another torch, CUDA or C library than is installed.",
        "Reinstall that package for this torch, and check LD_LIBRARY_PATH for stray libraries.",
    ),
    Cause(
        "cuda-library-missing",
        r"Error.*lib(cud|cublas|cusparse|curand|nccl|nvJitLink)\w*\.so[\d.]*: cannot open shared object",
        "A package needs a CUDA library of a version that is not installed.",
        "Install the package's build for torch's CUDA version, or add that library's folder to LD_LIBRARY_PATH.",
    ),
    Cause(
        "package-missing",
        r"Error.*No module named '\w+'",
        "That package is not installed in the environment that this process runs in.",
        "Install it, and check that the python or torchrun that the job calls lies in that environment on every node.",
    ),
)
