"""A Hub on loopback that serves folders, for the real huggingface_hub client to talk to."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, utils

from quantplan.checkpoint.files import Checkpoint
from quantplan.checkpoint.hub import NotServed, Unreachable

TOKEN = "hf_aSecretThatMustNotLeak"
API = re.compile(r"/api/(?:models|datasets)/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?")
FILE = re.compile(r"(?:/datasets)?/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # by repository, then revision: (commit, files)
        self.gated = set()
        self.outages = []  # the statuses of the next answers
        self.honours_ranges = True
        self.downloads = []  # the names of the files that were sent whole
        self.tokens = set()

    def publish(self, repo, folder):
        """Make the folder's files the new head of main, and return the commit."""
        paths = (path for path in sorted(folder.rglob("*")) if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.repos.setdefault(repo, {}).update(dict.fromkeys(("main", commit), (commit, files)))
        return commit


def tree_entry(name, data):
    blob = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    entry = {"type": "file", "path": name, "size": len(data), "oid": blob}
    if name.endswith((".safetensors", ".parquet")):
        sha = hashlib.sha256(data).hexdigest()
        entry |= {"oid": "0" * 40, "lfs": {"oid": sha, "size": len(data), "pointerSize": 130}}
    return entry


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.answer(urlsplit(self.path).path)
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def answer(self, path):
        hub = self.server
        hub.tokens.add(self.headers["Authorization"])
        if api := API.fullmatch(path):
            repo, route, revision = api.groups()
        elif file := FILE.fullmatch(path):
            repo, revision, name = file.groups()
        else:
            return 404, {}, b""
        if hub.outages:
            return hub.outages.pop(), {}, b""
        if repo not in hub.repos:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if (revision := unquote(revision or "main")) not in hub.repos[repo]:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        commit, files = hub.repos[repo][revision]
        if api:
            tree = [tree_entry(*item) for item in files.items()]
            for entry in tree if repo in hub.gated else ():
                if "lfs" in entry:
                    entry["lfs"]["oid"] = "*" * 64
            info = tree if route == "tree" else {"id": repo, "sha": commit}
            return 200, {}, json.dumps(info).encode()
        if repo in hub.gated:
            return 403, {"X-Error-Code": "GatedRepo"}, b""
        data, entry = files[name], tree_entry(name, files[name])
        headers = {"X-Repo-Commit": commit, "ETag": entry.get("lfs", entry)["oid"]}
        if self.headers["Range"] and hub.honours_ranges:
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            return 206, headers, data[first : last + 1]
        if self.command == "GET":
            hub.downloads.append(name)
        return 200, headers, data

    def log_message(self, *_):
        pass


def require_published(repo):
    """Skip a test on a real model if the real Hub does not give it, and for no other reason."""
    try:
        Checkpoint.open(repo)
    except (Unreachable, NotServed) as error:
        pytest.skip(f"needs the Hub or its cache: {error}")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Points the client at a fresh server and an empty cache, with no pause between retries."""
    server = Hub()
    settings = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr(utils._http, "time", SimpleNamespace(sleep=lambda seconds: None))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
