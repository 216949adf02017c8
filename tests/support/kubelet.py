"""Stands in for the kubelets of `kubernetes-cluster`, inside its network namespace.

Each pod that the real scheduler places gets namespaces of its own, an address on a bridge, its volumes, and its own
command and environment. In place of an image it has this machine's files.
"""

import base64
import http.server
import json
import os
import shlex
import signal
import ssl
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import psutil
import yaml

NET, PODS = "10.99.0", "/api/v1/namespaces/default/pods"
STATE = Path(sys.argv[1])
CONFIG = yaml.safe_load(Path(os.environ["KUBECONFIG"]).read_text())
AUTHORITY = Path(os.environ["KUBECONFIG"]).parent / CONFIG["clusters"][0]["cluster"]["certificate-authority"]
TRUST = ssl.create_default_context(cafile=AUTHORITY)
OF_THE_IMAGE = {name: os.environ[name] for name in ("PATH", "PYTHONPATH", "HF_HUB_OFFLINE") if name in os.environ}


def api(path, method="GET", body=None):
    kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
    headers = {"Authorization": f"Bearer {CONFIG['users'][0]['user']['token']}", "Content-Type": kind}
    request = urllib.request.Request(
        f"https://127.0.0.1:6443{path}", body and json.dumps(body).encode(), headers, method=method
    )
    try:
        return json.load(
            urllib.request.build_opener(
                urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=TRUST)
            ).open(request)
        )
    except urllib.error.HTTPError as error:
        if error.code != 404:
            raise


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


class Pod:
    def __init__(self, pod, number):
        self.name, self.address, self.killed_at = pod["metadata"]["name"], f"{NET}.{number}", None
        self.folder, spec = STATE / self.name, pod["spec"]
        (self.folder / "files").mkdir(parents=True)
        (self.folder / "last-words").touch()
        (container,) = spec["containers"]
        self.container, volumes = container["name"], {each["name"]: each for each in spec["volumes"]}
        with (STATE / "hosts").open("r+") as hosts:  # as the headless Service has it, and in place
            full = f"{spec['hostname']}.{spec['subdomain']}"
            lines = [line for line in hosts if full not in line]
            hosts.seek(0)
            service = api(f"/api/v1/namespaces/default/services/{spec['subdomain']}")
            is_served = service and service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
            hosts.writelines([*lines, f"{self.address} {full if is_served else ''} {spec['hostname']}\n"])
            hosts.truncate()
        steps = [
            "until ip link show eth0 >/dev/null 2>&1; do sleep 0.05; done",
            f"ip link set lo up; ip address add {self.address}/24 dev eth0; ip link set eth0 up",
            f"hostname {spec['hostname']}; mount --bind {STATE}/hosts /etc/hosts; mount -t tmpfs none /run",
            f"touch {container['terminationMessagePath']}",
            f"mount --bind {self.folder}/last-words {container['terminationMessagePath']}",
            *(self.mount(volumes[each["name"]], each["mountPath"], pod) for each in container["volumeMounts"]),
            f"exec {shlex.join(container['command'])}",
        ]
        apart = ["unshare", "--net", "--uts", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        with (self.folder / "log").open("w") as log:
            command = ["setpriv", "--pdeathsig", "KILL", *apart, "bash", "-ec", "\n".join(steps)]
            self.process = psutil.Popen(
                command, env=OF_THE_IMAGE | self.environment(pod), cwd="/", stdout=log, stderr=log
            )
        while not self.process.children():
            time.sleep(0.02)
        (self.folder / "pid").write_text(str(self.process.children()[0].pid))
        ip(f"link add pod{number} master pods type veth peer name eth0 netns {self.process.pid}")
        ip(f"link set pod{number} up")
        self.set_status("Running", {"running": {}})

    def mount(self, volume, place, pod):
        if "emptyDir" in volume:
            return f"mount -t tmpfs -o size={volume['emptyDir']['sizeLimit'].removesuffix('i')} none {place}"
        if "persistentVolumeClaim" in volume:
            claim = api(
                f"/api/v1/namespaces/default/persistentvolumeclaims/{volume['persistentVolumeClaim']['claimName']}"
            )
            path = api(f"/api/v1/persistentvolumes/{claim['spec']['volumeName']}")["spec"]["hostPath"]["path"]
            return f"mount --bind {path} {place}"
        of_map, downward = volume["projected"]["sources"]
        found = api(f"/api/v1/namespaces/default/configmaps/{of_map['configMap']['name']}")
        files = {name: text.encode() for name, text in found["data"].items()}
        for name, content in (
            files | {name: base64.b64decode(each) for name, each in found["binaryData"].items()}
        ).items():
            (self.folder / "files" / name).write_bytes(content)
        self.annotations = self.folder / "files" / downward["downwardAPI"]["items"][0]["path"]
        self.project(pod)
        return f"mkdir -p {place}; mount --bind -o ro {self.folder}/files {place}"

    def project(self, pod):
        (self.folder / "new").write_text(
            "".join(f"{name}={json.dumps(each)}\n" for name, each in pod["metadata"]["annotations"].items())
        )
        (self.folder / "new").replace(self.annotations)

    def environment(self, pod):
        (container,), found = pod["spec"]["containers"], {}
        for source in container.get("envFrom", ()):
            secret = api(f"/api/v1/namespaces/default/secrets/{source['secretRef']['name']}")
            found |= {name: base64.b64decode(each).decode() for name, each in secret["data"].items()}
        fields = {"status.podIP": self.address}
        for kind in ("labels", "annotations"):
            fields |= {f"metadata.{kind}['{name}']": each for name, each in pod["metadata"][kind].items()}
        for each in container["env"]:
            found[each["name"]] = (
                each["value"] if "value" in each else fields[each["valueFrom"]["fieldRef"]["fieldPath"]]
            )
        return found

    def set_status(self, phase, state):
        status = {"name": self.container, "state": state, "image": "", "imageID": "", "ready": False, "restartCount": 0}
        api(f"{PODS}/{self.name}/status", "PATCH", {"status": {"phase": phase, "containerStatuses": [status]}})

    def follow(self, pod):
        self.project(pod)
        if (code := self.process.poll()) is not None:
            if pod["status"]["phase"] == "Running":
                now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
                end = {"exitCode": 137 if (self.folder / "killed").exists() else code, "finishedAt": now}
                end["message"] = (self.folder / "last-words").read_text()
                self.set_status("Failed" if code else "Succeeded", {"terminated": end})
            if "deletionTimestamp" in pod["metadata"]:
                api(f"{PODS}/{self.name}", "DELETE", {"gracePeriodSeconds": 0})
        elif "deletionTimestamp" in pod["metadata"] and not self.killed_at:
            self.killed_at = time.monotonic() + pod["metadata"]["deletionGracePeriodSeconds"]
            for first in self.process.children():
                first.send_signal(signal.SIGTERM)
        elif self.killed_at and time.monotonic() > self.killed_at:
            self.process.kill()


class Logs(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        address = urllib.parse.urlparse(self.path)
        lines = (STATE / address.path.split("/")[3] / "log").read_bytes().splitlines(keepends=True)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"".join(lines[-int(dict(urllib.parse.parse_qsl(address.query)).get("tailLines", 0)) :]))

    def log_message(self, *_):
        pass


def serve_logs():
    key, certificate = STATE / "key", STATE / "certificate"
    making = [
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-subj",
        "/CN=kubelet",
        "-keyout",
        key,
        "-out",
        certificate,
    ]
    subprocess.run(["openssl", *making], check=True, capture_output=True)
    server, context = (
        http.server.ThreadingHTTPServer(("127.0.0.1", 10250), Logs),
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
    )
    context.load_cert_chain(certificate, key)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    status = {
        "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": 10250}},
    }
    for node in api("/api/v1/nodes")["items"]:
        api(f"/api/v1/nodes/{node['metadata']['name']}/status", "PATCH", {"status": status})


def main():
    (STATE / "hosts").write_text("127.0.0.1 localhost\n")
    ip("link add pods up type bridge")
    serve_logs()
    print(os.getpid(), os.environ["KUBECONFIG"], flush=True)
    pods = {}
    while not (STATE / "end").exists():
        for pod in api(PODS)["items"]:
            if (uid := pod["metadata"]["uid"]) in pods:
                pods[uid].follow(pod)
            elif "nodeName" in pod["spec"]:
                pods[uid] = Pod(pod, len(pods) + 2)
        time.sleep(0.5)


main()
