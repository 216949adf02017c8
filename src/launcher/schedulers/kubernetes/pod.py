"""A Kubernetes job, from inside one of its pods."""

import json
import os
import shutil
import socket
import zipfile
from contextlib import suppress

from launcher.errors import Refusal
from launcher.hardware.inventory import Inventory, Node, take_inventory
from launcher.schedulers.base import Allocation, Order, PodJob
from launcher.schedulers.kubernetes.manifest import ANNOTATIONS_FILE, CODE_FILE, FILES, LAST_WORDS, ORDER_FILE, STOP
from launcher.spec.schema import Hardware, Spec
from launcher.version import exact_version

_PORT = 29400  # a pod has every port to itself
_MOST_WORDS = 4000  # bytes. The kubelet would keep the end, and the cause comes first


class Pod(PodJob):
    """It knows only what the manifest gives it, and never calls the cluster."""

    def __init__(self) -> None:
        self.id = self.first_id = os.environ["LAUNCH_JOB"]
        self.node, self.nodes = int(os.environ["JOB_COMPLETION_INDEX"]), int(os.environ["LAUNCH_NODES"])
        self.head_name, self.is_restarted = os.environ["LAUNCH_HEAD"], True

    def order(self) -> Order:
        if (planned := os.environ["LAUNCH_VERSION"]) != (own := exact_version()):
            raise Refusal(
                f"the job was planned by launch {planned}, and the image has {own}.",
                "Build the image from the source that you submit from, give it a new tag, and resume with that.",
            )
        return Order.model_validate_json((FILES / ORDER_FILE).read_bytes())

    def unpack(self, order: Order) -> None:
        shutil.rmtree(order.place / "code", ignore_errors=True)
        with zipfile.ZipFile(FILES / CODE_FILE) as archive:
            archive.extractall(order.place / "code")
        order.working_dir.mkdir(parents=True, exist_ok=True)

    def survey(self) -> str:
        try:
            here = take_inventory(self.order().spec.hardware.model_copy(update={"nodes": 1}), to_run_here=True)
        except Refusal as refusal:
            return json.dumps({"refusal": [f"on {socket.gethostname()}, {refusal.problem}", *refusal.details[:1]]})
        cores = min(here.nodes[0].cores or 1, int(os.environ["LAUNCH_CORES"]))
        node = here.nodes[0].model_copy(update={"host": socket.gethostname(), "cores": cores})
        return json.dumps({"node": node.model_dump(mode="json"), "warnings": here.warnings})

    def allocation(self, surveys: str, hardware: Hardware) -> Allocation:
        found = list(map(json.loads, surveys.splitlines()))
        if refused := next((each["refusal"] for each in found if "refusal" in each), None):
            raise Refusal(*refused)
        inventory = Inventory(
            device_type="cpu" if hardware.device_type == "cpu" else "cuda",
            nodes=tuple(Node.model_validate(each["node"]) for each in found),
            at_hand=True,
            warnings=tuple(dict.fromkeys(warning for each in found for warning in each["warnings"])),
        )
        return Allocation(inventory, os.environ["LAUNCH_ADDRESS"], _PORT)

    def as_allocated(self, spec: Spec, inventory: Inventory) -> Spec:
        return spec

    def is_asked_to_stop(self) -> bool:
        return f"{STOP}=" in (FILES / ANNOTATIONS_FILE).read_text(encoding="utf-8")

    def leave_word(self, text: str) -> None:
        with suppress(OSError):  # the log has it too
            LAST_WORDS.write_bytes(text.encode(errors="replace")[:_MOST_WORDS])
