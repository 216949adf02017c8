"""A stand-in for the hub on loopback, with the few calls that an upload makes."""

import base64
import json
import threading
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


@contextmanager
def serving(token):
    hub = SimpleNamespace(private={}, files=defaultdict(dict), titles={})

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def answer(self, body, status=200):
            self.send_response(status)
            self.send_header("Content-Length", len(content := json.dumps(body).encode()))
            self.end_headers()
            self.wfile.write(content)

        def do_GET(self):
            name = "/".join(self.path.partition("?")[0].split("/")[3:5])
            if "/tree/" in self.path:
                return self.answer([{"type": "file", "path": each, "size": 1, "oid": "0"} for each in hub.files[name]])
            if "/commits/" in self.path:
                commit = {"id": "0" * 40, "authors": [], "date": "2026-01-01T00:00:00.000Z", "message": ""}
                return self.answer([commit | {"title": hub.titles.get(name, "initial commit")}])
            return self.answer({"id": name, "private": hub.private.get(name), "sha": "0" * 40})

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.headers["Authorization"] != f"Bearer {token}":
                return self.answer({"error": "Invalid credentials"}, 401)
            if self.path.endswith("/repos/create"):
                asked = json.loads(body)
                name = f"{asked['organization']}/{asked['name']}"
                hub.private.setdefault(name, bool(asked.get("private") or asked.get("visibility") == "private"))
                return self.answer({"url": f"{hub.url}/{name}"})
            if "/preupload/" in self.path:
                files = json.loads(body)["files"]
                return self.answer(
                    {
                        "files": [
                            {"path": each["path"], "uploadMode": "regular", "shouldIgnore": False} for each in files
                        ]
                    }
                )
            if "/commit/" in self.path:
                name = "/".join(self.path.split("/")[3:5])
                for line in map(json.loads, body.splitlines()):
                    if line["key"] == "header":
                        hub.titles[name] = line["value"]["summary"]
                    elif line["key"] == "file":
                        hub.files[name][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                    else:
                        del hub.files[name][line["value"]["path"]]
                return self.answer({"commitUrl": f"{hub.url}/me/tea/commit/{'1' * 40}", "commitOid": "1" * 40})
            return self.answer([] if "paths-info" in self.path else {})

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hub.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield hub
        server.shutdown()
