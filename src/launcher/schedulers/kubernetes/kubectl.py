"""Talking to the cluster."""

import json
import shutil
import subprocess
from typing import Any, NamedTuple

from launcher.errors import Refusal

_TIMEOUT = 120


def _run(*words: str, shows: bool = False) -> subprocess.CompletedProcess[str]:
    if shutil.which("kubectl") is None:
        raise Refusal("kubectl is not on the PATH.", "Install it, or write the manifest with `launch plan --out DIR`.")
    try:
        return subprocess.run(
            ["kubectl", *words],
            stdin=subprocess.DEVNULL,
            stdout=None if shows else subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            timeout=None if shows else _TIMEOUT,
        )
    except subprocess.TimeoutExpired:
        raise Refusal(f"the cluster did not answer kubectl within {_TIMEOUT} seconds.") from None


class Namespace(NamedTuple):
    """With its context, so that a job is still found after kubectl has been pointed elsewhere."""

    context: str
    name: str

    @staticmethod
    def current(name: str | None) -> "Namespace":
        config = json.loads(_run("config", "view", "--minify", "--output=json").stdout or "{}")
        context = (config.get("contexts") or [{"name": "", "context": {}}])[0]  # there is none inside a pod
        return Namespace(context["name"], name or context["context"].get("namespace", "default"))

    def attempt(self, *words: str, shows: bool = False) -> subprocess.CompletedProcess[str]:
        return _run(f"--context={self.context}", f"--namespace={self.name}", *words, shows=shows)

    def run(self, *words: str, shows: bool = False) -> str:
        if (done := self.attempt(*words, shows=shows)).returncode:
            raise Refusal(f"kubectl {words[0]} fails:", *done.stderr.strip().splitlines()[-6:])
        return done.stdout

    def get(self, *words: str) -> Any:
        """None if there is no such thing."""
        return json.loads(self.run("get", *words, "--ignore-not-found", "--output=json") or "null")

    def lacks(self, kind: str, name: str) -> bool:
        """False too for a user who may not ask."""
        return "(NotFound)" in self.attempt("get", kind, name, "--output=name").stderr


def job_id(namespace: Namespace, name: str) -> str:
    return "/".join([*namespace, name])


def split_id(job: str) -> tuple[Namespace, str]:
    context, namespace, name = job.rsplit("/", 2)
    return Namespace(context, namespace), name
