"""A run's `job.k8s.yaml`: an Indexed Job, a headless Service for its pods' names, and a ConfigMap with its order."""

import base64
import math
import re
from pathlib import Path
from typing import Any

import yaml

from launcher.errors import Refusal
from launcher.plan.schema import Plan
from launcher.render.resources import cores_per_rank, ram_gib
from launcher.schedulers.base import EVICTED, FAILED, REFUSED, STOPPED
from launcher.schedulers.kubernetes.order import job_name, make_order
from launcher.spec.kubernetes import Kubernetes
from launcher.spec.quantities import seconds
from launcher.units import MIB, size
from launcher.version import exact_version

LABEL, STOP = "launch/run", "launch/stop"
FILES, LAST_WORDS = Path("/run/launch"), Path("/run/launch-ended")
ORDER_FILE, CODE_FILE, ANNOTATIONS_FILE = "order.json", "code.zip", "annotations"
CONTAINER, _GPU = "launch", "nvidia.com/gpu"
_MOST_BYTES = MIB  # of a ConfigMap
_CRASHES = 3  # of each pod, such as kills for RAM. Evictions do not count
_SAVE_RATE, _LEAST_GRACE = (
    100 * MIB,
    120,
)  # bytes a second to a network volume; and seconds, as it may show a new file late

Document = dict[str, Any]


def check_site(site: Kubernetes) -> None:
    for name in ("image", "volume"):
        if not getattr(site, name):
            raise Refusal(f"a Kubernetes job needs hardware.kubernetes.{name}.", "See docs/kubernetes.md.")
    if derived := {"cpu", "memory", _GPU} & _pairs(site.resources).keys():
        raise Refusal(
            f"hardware.kubernetes.resources has {min(derived)}, which is derived from the plan.",
            "Use hardware.devices_per_node, hardware.kubernetes.cpus_per_device and hardware.kubernetes.memory_gib.",
        )


def _pairs(entries: tuple[str, ...]) -> dict[str, str]:
    return {name: value for name, _, value in (entry.partition("=") for entry in entries)}


def _given(**fields: Any) -> Document:
    return {name: value for name, value in fields.items() if value}


def _toleration(taint: str) -> Document:
    pair, _, effect = taint.partition(":")
    key, equals, value = pair.partition("=")
    return _given(key=key, operator="Equal" if equals else "Exists", value=value, effect=effect)


def _grace(plan: Plan) -> int:
    """To finish a step and save."""
    if asked := plan.spec.hardware.kubernetes.grace:
        return math.ceil(seconds(asked))
    return _LEAST_GRACE + math.ceil((plan.step_seconds or 0) * plan.time_factor + plan.checkpoint_bytes / _SAVE_RATE)


def _container(plan: Plan, name: str) -> Document:
    site, ranks = plan.spec.hardware.kubernetes, plan.ranks_per_node[0]
    cores = (site.cpus_per_device or cores_per_rank(plan)) * ranks
    limits = {"memory": f"{site.memory_gib or ram_gib(plan) + ranks}Gi", **_pairs(site.resources)}
    limits |= {_GPU: str(ranks)} if plan.device_type == "cuda" else {}
    values = {"LAUNCH_VERSION": exact_version(), "LAUNCH_NODES": plan.nodes, "LAUNCH_HEAD": f"{name}-0.{name}"}
    values |= {"LAUNCH_CORES": cores, "HF_HOME": f"{site.mount}/huggingface", "PYTHONUNBUFFERED": 1}
    fields = {"LAUNCH_JOB": "metadata.labels['batch.kubernetes.io/controller-uid']", "LAUNCH_ADDRESS": "status.podIP"}
    uses_rdma = any(re.search("rdma|efa", each) for each in _pairs(site.resources))
    return _given(
        name=CONTAINER,
        image=site.image,
        command=["launch", "job", "pod"],
        env=[
            *({"name": key, "value": str(value)} for key, value in values.items()),
            *({"name": key, "valueFrom": {"fieldRef": {"fieldPath": path}}} for key, path in fields.items()),
        ],
        envFrom=[{"secretRef": {"name": each}} for each in site.secrets],
        # No limit on the CPU: throttling one rank holds up all the others.
        resources={"requests": {"cpu": str(cores), **limits}, "limits": limits},
        securityContext=uses_rdma and {"capabilities": {"add": ["IPC_LOCK"]}},
        volumeMounts=[
            {"name": "volume", "mountPath": site.mount},
            {"name": "shared-memory", "mountPath": "/dev/shm"},
            {"name": "order", "mountPath": str(FILES), "readOnly": True},
        ],
        terminationMessagePath=str(LAST_WORDS),
        terminationMessagePolicy="FallbackToLogsOnError",
    )


def _pod(plan: Plan, name: str) -> Document:
    site = plan.spec.hardware.kubernetes
    annotations = {"path": ANNOTATIONS_FILE, "fieldRef": {"fieldPath": "metadata.annotations"}}
    files = [{"configMap": {"name": name}}, {"downwardAPI": {"items": [annotations]}}]
    taints = [*site.tolerations, *([f"{_GPU}:NoSchedule"] if plan.device_type == "cuda" else [])]
    return {
        "restartPolicy": "Never",
        "subdomain": name,
        "terminationGracePeriodSeconds": _grace(plan),
        "enableServiceLinks": False,
        "automountServiceAccountToken": False,
        **_given(
            serviceAccountName=site.service_account,
            imagePullSecrets=site.image_pull_secret and [{"name": site.image_pull_secret}],
            nodeSelector=_pairs(site.node_selector),
            tolerations=list(map(_toleration, taints)),
        ),
        "containers": [_container(plan, name)],
        "volumes": [
            {"name": "volume", "persistentVolumeClaim": {"claimName": site.volume}},
            {"name": "shared-memory", "emptyDir": {"medium": "Memory", "sizeLimit": f"{plan.ranks_per_node[0]}Gi"}},
            {"name": "order", "projected": {"sources": files}},
        ],
    }


def _failure_rules() -> list[Document]:
    def on(*codes: int) -> Document:
        return {"containerName": CONTAINER, "operator": "In", "values": list(codes)}

    return [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "Ignore", "onExitCodes": on(EVICTED)},
        {"action": "FailJob", "onExitCodes": on(FAILED, REFUSED, STOPPED)},
    ]


def manifest(plan: Plan, folder: Path) -> str:
    check_site(site := plan.spec.hardware.kubernetes)
    name, (order, code) = job_name(plan, folder), make_order(plan, folder)
    if (sent := len(text := order.model_dump_json()) + len(code)) > _MOST_BYTES:
        raise Refusal(
            f"the recipe and its code take {size(sent)}, and at most {size(_MOST_BYTES)} can travel with a job.",
            "Install the code in the image, and name it as module:NAME.",
        )

    def document(version: str, kind: str, labels: Document, **body: Any) -> Document:
        metadata = _given(name=name, namespace=site.namespace, labels={LABEL: name, **labels})
        return {"apiVersion": version, "kind": kind, "metadata": metadata, **body}

    job = {
        "completionMode": "Indexed",
        "completions": plan.nodes,
        "parallelism": plan.nodes,
        **_given(suspend=bool(site.queue)),  # Kueue lifts that
        "backoffLimit": _CRASHES * plan.nodes,
        "podFailurePolicy": {"rules": _failure_rules()},
        "template": {
            "metadata": _given(labels={LABEL: name}, annotations=_pairs(site.annotations)),
            "spec": _pod(plan, name),
        },
    }
    service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {LABEL: name}}
    documents = [
        document(
            "v1", "ConfigMap", {}, data={ORDER_FILE: text}, binaryData={CODE_FILE: base64.b64encode(code).decode()}
        ),
        document("v1", "Service", {}, spec=service),
        document("batch/v1", "Job", {"kueue.x-k8s.io/queue-name": site.queue} if site.queue else {}, spec=job),
    ]
    # Quoted, since Go reads more bare words as numbers and truth values than Python does.
    body = yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=10**6)
    return f"# Generated from plan.json. `launch submit` and `launch resume` create these with kubectl.\n{body}"


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        is_word = len(data) > 1 and data[0].isalpha()
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if is_word else '"')

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_str)
