"""A stand-in for the Hugging Face hub on loopback, to be reached through the real huggingface_hub client."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from tests.fixtures import checkpoints

SPLIT = [f"BF16/M-BF16-0000{part}-of-00002.gguf" for part in (1, 2)]
PUBLISHED = [
    "README.md", "M-Q4_K_M.gguf", "M-UD-Q4_K_M.gguf", "M-UD-Q4_K_XL.gguf", "M.q8_0.gguf", "M-F16.gguf", "M-IQ4_XS.gguf",
    *SPLIT, "mmproj-F16.gguf", "M-imatrix.gguf", "mtp-M-Q4_0.gguf", "mtp-M-Q8_0.gguf", "mtp-M-F16.gguf",
    "dflash-M-Q8_0.gguf", "dspark-M-BF16.gguf", "eagle3-M-Q4_K_M.gguf",
]  # fmt: skip


def etag(name, content):
    if name.endswith((".gguf", ".safetensors")):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        revision, _, name = path.removeprefix("/owner/repo/resolve/").partition("/")
        is_listing = path.startswith("/api/models/owner/repo")
        if is_listing:
            revision = unquote(path.partition("/revision/")[2]) or "main"
        elif not path.startswith("/owner/repo/resolve/"):
            return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        if refusal := hub.refusals.get("listing" if is_listing else "files"):
            return self.reply(refusal[0], b"", {"X-Error-Code": refusal[1]})
        commit = hub.tags.get(revision, revision)
        hub.commits[hub.commit] = dict(hub.files)
        if (commit := hub.commit if commit == "main" else commit) not in hub.commits:
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if is_listing:
            siblings = [{"rfilename": name} for name in hub.commits[commit]]
            return self.reply(200, json.dumps({"id": "owner/repo", "sha": commit, "siblings": siblings}).encode())
        if self.command == "GET":
            hub.sent.append(name)
            hub.files |= hub.pushed_meanwhile
        content = hub.commits[commit][name]
        headers = {"X-Repo-Commit": commit, "ETag": f'"{etag(name, content)}"'}
        if self.command == "HEAD":
            return self.reply(200, content, headers)
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if hub.honours_range else 0
        hub.starts.append(start)
        body = hub.tamper(name, content[start:])
        self.reply(206 if start else 200, body, headers | {"Content-Length": str(len(content) - start)})

    do_HEAD = do_GET

    def reply(self, status, body, headers=()):
        self.send_response(status)
        for key, value in {"Content-Length": str(len(body)), **dict(headers)}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class Hub(ThreadingHTTPServer):
    """One repository, owner/repo."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.files, self.sent = f"http://127.0.0.1:{self.server_port}", {}, []
        self.commits, self.tags, self.refusals, self.pushed_meanwhile = {}, {}, {}, {}
        self.starts = []  # the first byte of each download
        self.honours_range = True
        self.tamper = lambda name, body: body  # a shorter body breaks the connection
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def commit(self):
        return hashlib.sha1(repr(self.files).encode()).hexdigest()

    def publish(self, names):
        self.files = {name: name.encode() for name in names}

    def publish_checkpoint(self, folder, config):
        self.files = {path.name: path.read_bytes() for path in checkpoints.write(folder, config, shards=2).iterdir()}

    def stop(self):
        self.shutdown()
        self.server_close()
