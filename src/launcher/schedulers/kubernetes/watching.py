"""How a job is doing, from what the cluster knows of it and of its pods."""

from typing import Any

from launcher.schedulers.base import FAILED, FINISHED, REFUSED, STOPPED, Report
from launcher.schedulers.kubernetes.kubectl import Namespace
from launcher.schedulers.kubernetes.manifest import CONTAINER, LABEL

Item = dict[str, Any]
_INDEX = "batch.kubernetes.io/job-completion-index"
_LOG_LINES = 200


def newest_pods(namespace: Namespace, name: str) -> dict[int, Item]:
    """By their numbers."""
    pods = (namespace.get("pods", f"--selector={LABEL}={name}") or {}).get("items", [])
    pods.sort(key=lambda pod: pod["metadata"]["creationTimestamp"])
    return {int(pod["metadata"]["annotations"][_INDEX]): pod for pod in pods}


def _condition(item: Item, *kinds: str, status: str = "True") -> Item | None:
    conditions = item["status"].get("conditions", [])
    return next((each for each in conditions if each["type"] in kinds and each["status"] == status), None)


def _container(pod: Item, state: str) -> Item:
    own = [each for each in pod["status"].get("containerStatuses", []) if each["name"] == CONTAINER]  # a mesh adds one
    return dict(own[0]["state"].get(state, {})) if own else {}


def _last_warning(namespace: Namespace, item: Item) -> str:
    chosen = f"--field-selector=involvedObject.uid={item['metadata']['uid']},type=Warning"
    lines = namespace.attempt("get", "events", chosen, "--output=jsonpath={range .items[*]}{.message}{'\\n'}{end}")
    return next(reversed(lines.stdout.strip().splitlines()), "")


def _why_waiting(namespace: Namespace, job: Item, pods: dict[int, Item]) -> str | None:
    if job["spec"].get("suspend"):
        queue = job["metadata"]["labels"].get("kueue.x-k8s.io/queue-name")
        return f"it waits for quota in Kueue's queue {queue}" if queue else "it is suspended"
    for index in range(job["spec"]["completions"]):
        if (pod := pods.get(index)) is None or pod["status"]["phase"] == "Failed":
            why = _last_warning(namespace, job)
            return f"pod {index} cannot be made: {why}" if why else f"pod {index} is about to be made"
        if unplaced := _condition(pod, "PodScheduled", status="False"):
            asked = ", ".join(map(" ".join, pod["spec"]["containers"][0]["resources"]["requests"].items()))
            return f"no node takes pod {index}, which asks for {asked}: {unplaced.get('message', '')}"
        if pod["status"]["phase"] == "Pending":
            why = _container(pod, "waiting").get("message") or _last_warning(namespace, pod)
            return f"pod {index} has not started" + (f": {why}" if why else "")
    return None


def _ending(failure: Item, pods: dict[int, Item]) -> tuple[Any, str]:
    """Every pod leaves the same last words, since the first to fail has the others deleted."""
    ends = [end for _, pod in sorted(pods.items()) if (end := _container(pod, "terminated"))]
    if own := next((end for end in ends if end["exitCode"] in (FAILED, REFUSED, STOPPED)), None):
        return "stopped" if own["exitCode"] == STOPPED else "failed", own.get("message", "").strip()
    if any(end.get("reason") == "OOMKilled" for end in ends):
        return "failed", "its pods were killed for passing their RAM limit. Raise hardware.kubernetes.memory_gib."
    codes = ", ".join(str(end["exitCode"]) for end in ends if end["exitCode"] != FINISHED)
    return "failed", failure.get("message", "") + (f". Its pods ended with {codes}." if codes else "")


def report(namespace: Namespace, name: str) -> Report | None:
    if (job := namespace.get("job", name)) is None:
        return None
    pods = newest_pods(namespace, name)
    log = namespace.attempt("logs", pods[0]["metadata"]["name"], f"--tail={_LOG_LINES}").stdout if 0 in pods else ""
    if _condition(job, "Complete"):
        return Report("finished", "", log)
    if failure := _condition(job, "Failed", "FailureTarget"):
        return Report(*_ending(failure, pods), log)
    why = _why_waiting(namespace, job, pods)
    return Report("queued", why, log) if why else Report("running", "running", log)
