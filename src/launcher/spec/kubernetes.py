"""The keys of `hardware.kubernetes`."""

from typing import Annotated

from pydantic import Field

from launcher.settings import Count, Expects, Section, Text
from launcher.spec.quantities import Time

Name = Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$"), Expects("a Kubernetes name")]
Pair = Annotated[str, Field(pattern=r"^[\w./-]+=.*$"), Expects("NAME=VALUE")]
Taint = Annotated[
    str,
    Field(pattern=r"^[\w./-]+(=[\w.-]*)?(:(NoSchedule|PreferNoSchedule|NoExecute))?$"),
    Expects("KEY[=VALUE][:EFFECT]"),
]
Mount = Annotated[str, Field(pattern=r"^(/[\w.-]+)+$"), Expects("an absolute path of letters, digits, dots and dashes")]


class Kubernetes(Section):
    """A cluster's settings for `launch submit`."""

    image: Text | None = None
    """An image that has this very version of launch, as the Dockerfile builds it."""
    volume: Name | None = None
    """The claim that holds runs, caches and data. Several nodes need it to be ReadWriteMany."""
    mount: Mount = "/volume"
    """Where the pods see it."""
    namespace: Name | None = None
    """By default that of kubectl's context."""
    queue: Name | None = None
    """Kueue's local queue."""
    secrets: tuple[Name, ...] = ()
    """Secrets whose entries become the pods' environment variables, such as `HF_TOKEN`."""
    image_pull_secret: Name | None = None
    """For a private registry."""
    service_account: Name | None = None
    """The pods need no rights in the cluster. It may give them a cloud's, for `checkpoint.copy_to`."""
    node_selector: tuple[Pair, ...] = ()
    """Labels that the nodes must have."""
    tolerations: tuple[Taint, ...] = ()
    """Taints to tolerate, as `kubectl taint` writes them."""
    resources: tuple[Pair, ...] = ()
    """Further resources for each pod, such as `rdma/ib=1`."""
    annotations: tuple[Pair, ...] = ()
    """For the pods, such as the networks that Multus is to attach."""
    grace: Time | None = None
    """How long an evicted pod has to save. By default from a step's predicted time and a checkpoint's size."""
    cpus_per_device: Count | None = None
    """By default 4, or 8 with offloading."""
    memory_gib: Count | None = None
    """RAM of each pod. By default the plan's peak, `/dev/shm` and a margin."""
