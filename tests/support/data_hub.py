"""A stand-in for the hub on loopback that serves one data set, and can be made to fail."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

NAME, COMMIT = "me/corpus", "a" * 40


@contextmanager
def serving(files):
    """`files` has the bytes of each path. While `hub.broken` says so for a path, its downloads are cut off."""
    hub = SimpleNamespace(broken=lambda path: False, downloads=[])
    entries = [{"type": "file", "path": path, "size": len(content), "oid": "0"} for path, content in files.items()]

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def answer(self, content, status=200, **headers):
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            self.send_response(status)
            for name, value in {
                "Content-Length": len(content),
                "X-Repo-Commit": COMMIT,
                "ETag": '"0"',
                **headers,
            }.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else content)

        def download(self, name):
            if self.command == "GET":
                hub.downloads.append(name)
                if hub.broken(name):
                    return self.answer({"error": "gone for a while"}, 400)
            start, end = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "bytes=0-").groups()
            return self.answer(
                files[name][int(start) : int(end) + 1 if end else None], 206 if self.headers["Range"] else 200
            )

        def do_GET(self):
            path = unquote(self.path.partition("?")[0])
            if (name := re.sub(r".*/resolve/[^/]+/", "", path)) in files:
                return self.download(name)
            if re.search(r"/tree/[^/]+/?$", path):
                return self.answer(entries)
            if re.fullmatch(rf"/api/datasets/{NAME}(/revision/[^/]+)?", path):
                siblings = [{"rfilename": each["path"], "size": each["size"]} for each in entries]
                return self.answer({"id": NAME, "sha": COMMIT, "siblings": siblings})
            return self.answer({"error": "not found"}, 404, **{"X-Error-Code": "EntryNotFound"})

        do_HEAD = do_GET

        def do_POST(self):
            asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
            return self.answer([each for each in entries if each["path"] in asked])

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hub.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield hub
        server.shutdown()
