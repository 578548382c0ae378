"""A Hugging Face hub on loopback, and a way to run code against it."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40


class MockHub(ThreadingHTTPServer):
    def __init__(self, repos, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repos, self.home, self.requests = repos, home, []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def server_close(self):
        self.shutdown()
        super().server_close()

    def run(self, setup, *expressions):
        """Each expression's value or InputError, from a process: the hub's address is read once."""
        script = (
            f"from rollstream.schemas.errors import InputError\n{setup}\n"
            f"for expression in {expressions!r}:\n"
            "    try: print(eval(expression))\n"
            "    except InputError as error: print(error)\n"
        )
        environment = {name: value for name, value in os.environ.items() if name[:3] != "HF_"} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(self.home),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }
        done = subprocess.run(
            [sys.executable, "-c", script], env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        parts = unquote(urlsplit(self.path).path).split("/")[1:]
        owner, name, *rest = [part for part in parts if part not in ("api", "models", "datasets")]
        files = self.server.repos.get(f"{owner}/{name}")
        if files is None:
            return self.reply(401, error="RepoNotFound")
        if rest[:1] == ["resolve"]:
            content = files.get("/".join(rest[2:]))
            if name == "gated":
                return self.reply(403, error="GatedRepo")
            return (
                self.reply(404, error="EntryNotFound")
                if content is None
                else self.reply(200, content)
            )
        if rest[:1] in (["tree"], ["paths-info"]):
            if rest[2:]:
                return self.reply(404, error="EntryNotFound")
            listing = [{"type": "file", "path": f, "size": len(files[f]), "oid": f} for f in files]
            return self.reply(200, json.dumps(listing).encode())
        siblings = [{"rfilename": file} for file in files]
        info = {"id": f"{owner}/{name}", "sha": COMMIT, "siblings": siblings}
        return self.reply(200, json.dumps(info).encode())

    do_HEAD = do_POST = do_GET

    def reply(self, status, body=b"", error=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
