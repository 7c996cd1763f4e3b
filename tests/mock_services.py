"""S3 (moto) and a mock of the Hugging Face Hub on 127.0.0.1, with their clients pointed at them.

The Hub's endpoints, payloads and error codes are those that huggingface_hub's source uses. The mock
has one dataset repository, and takes large files through Git LFS, not Xet.
"""

import base64
import hashlib
import json
import logging
import math
import os
import re
import threading
import time
from collections import Counter
from contextlib import contextmanager
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from file_server import Handler, run_server

REPO_ID = "lab/study"
HUB_URL = f"hf://datasets/{REPO_ID}"
_TOKEN = "hf_dummy"
_PAGE_SIZE = 100
_DATE = "2025-01-01T00:00:00.000Z"


class _EmptyReply(Exception):
    """An error or a redirect, with the arguments (status, headers)."""


class MockHub:
    def __init__(self):
        self.commits = {}  # the tree of each commit of main, oldest first; empty without a repo
        self.blobs, self.lfs_filenames = {}, {}  # by SHA-256
        self.tags = {}  # the tree of each tag, whose name also serves as its commit
        self.is_private, self.ignored_pattern = True, None
        self.requests = []  # (rate limit bucket, method, path)
        self.uploaded_bytes = 0
        self.on_request = lambda method, path: None  # may return an error status
        # (requests, window in seconds): an anonymous user's quotas, and a repository's commits.
        self.quotas = {"api": (500, 300), "resolvers": (3000, 300), "commits": (128, 3600)}
        self.rate_limited_count, self.get_time = 0, time.monotonic
        self._windows, self._lock = {}, threading.RLock()

    @property
    def head(self):
        return next(reversed(self.commits))

    def get_files(self):
        return {path: self.blobs[oid] for path, oid in self.commits[self.head].items()}

    def create_repository(self, files=None, is_private=True):
        self.is_private = is_private
        self.commit_files({".gitattributes": b"*.parquet filter=lfs\n", **(files or {})})

    def commit_files(self, files):
        tree = self.commits[self.head] if self.commits else {}
        self._add_commit(tree | {path: self._add_blob(data) for path, data in files.items()})

    def handle_request(self, method, url, headers, body):
        """Return the reply's body and headers."""
        path = unquote(urlsplit(url).path)
        if status := self.on_request(method, path):
            raise _EmptyReply(status, {})
        with self._lock:
            if path.startswith("/storage/"):  # presigned, so it takes no token and has no quota
                if headers.get("Authorization", "").startswith("Bearer"):
                    raise _EmptyReply(400, {})
                if method != "PUT":
                    return self.blobs[path.rpartition("/")[2]], {}
                self.uploaded_bytes += len(body)
                self._add_blob(body)
                return b"", {}
            bucket = "resolvers" if "/resolve/" in path else "api"
            self.requests.append((bucket, method, path))
            self._spend_quota(bucket)
            is_owner = headers["Authorization"] == f"Bearer {_TOKEN}"
            if REPO_ID in path and not (self.commits and (is_owner or not self.is_private)):
                raise _EmptyReply(404 if is_owner else 401, {"X-Error-Code": "RepoNotFound"})
            if method not in ("GET", "HEAD") and not is_owner:
                raise _EmptyReply(401, {})
            route = path.removeprefix("/api").removeprefix(f"/datasets/{REPO_ID}")
            return self._route(route, parse_qs(urlsplit(url).query), body, path)

    def _route(self, route, query, body, path):
        match route.strip("/").split("/"):
            case [""]:
                return {"id": REPO_ID, "sha": self.head, "private": self.is_private}, {}
            case ["repos", "create"]:
                if self.commits:
                    raise _EmptyReply(409, {})
                self.create_repository(is_private=json.loads(body).get("visibility") == "private")
                return {"url": f"{self.url}/datasets/{REPO_ID}"}, {}
            case ["resolve", revision, *names]:
                if not (oid := self._get_tree(revision).get("/".join(names))):
                    raise _EmptyReply(404, {"X-Error-Code": "EntryNotFound"})
                if oid in self.lfs_filenames:
                    raise _EmptyReply(302, {"Location": f"{self.storage_url}/{oid}"})
                return self.blobs[oid], {}
            case ["tree", revision]:
                entries = [self._describe_file(*item) for item in self._get_tree(revision).items()]
                return self._paginate(entries, query, path)
            case ["lfs-files"]:
                entries = [
                    {
                        "fileOid": oid,
                        "oid": oid[:40],
                        "filename": name,
                        "size": 1,
                        "pushedAt": _DATE,
                    }
                    for oid, name in self.lfs_filenames.items()
                ]
                return self._paginate(entries, query, path)
            case ["lfs-files", "batch"]:
                for oid in json.loads(body)["deletions"]["sha"]:
                    del self.blobs[oid], self.lfs_filenames[oid]
            case ["preupload", "main"]:
                return {"files": list(map(self._choose_upload_mode, json.loads(body)["files"]))}, {}
            case [".git", "info", "lfs", "objects", "batch"]:
                objects = json.loads(body)["objects"]
                for entry in objects:
                    if entry["oid"] not in self.blobs:
                        entry["actions"] = {
                            "upload": {"href": f"{self.storage_url}/{entry['oid']}"}
                        }
                return {"objects": objects}, {}
            case ["commit", "main"]:
                self._apply_commit(*map(json.loads, body.splitlines()))
                commit_url = f"{self.url}/datasets/{REPO_ID}/commit/{self.head}"
                return {"commitUrl": commit_url, "commitOid": self.head}, {}
            case ["super-squash", "main"]:  # LFS objects outlive the commits that refer to them
                tree, self.commits = self.commits[self.head], {}
                self._add_commit(tree)
                trees = tree, *self.tags.values()
                kept_oids = set(self.lfs_filenames).union(*map(dict.values, trees))
                self.blobs = {oid: self.blobs[oid] for oid in kept_oids}
            case ["refs"]:
                reply = {"converts": [], "pullRequests": []}
                for key, prefix, names in (
                    ("branches", "heads", ["main"]),
                    ("tags", "tags", self.tags),
                ):
                    reply[key] = [
                        {"name": name, "ref": f"refs/{prefix}/{name}", "targetCommit": name}
                        for name in names
                    ]
                return reply, {}
            case ["settings"]:
                self.is_private = json.loads(body)["visibility"] == "private"
            case ["validate-yaml"]:
                pass
            case _:
                raise _EmptyReply(400, {"X-Error-Message": f"Not mocked: {route}"})
        return {}, {}

    def _spend_quota(self, bucket):
        (limit, seconds), now = self.quotas[bucket], self.get_time()
        stop, count = self._windows.get(bucket, (0, 0))
        stop, count = (stop, count + 1) if now < stop else (now + seconds, 1)
        self._windows[bucket] = stop, count
        if count > limit:
            self.rate_limited_count += 1
            policy = f'"fixed window";"{bucket}";q={limit};w={seconds}'
            state = f'"{bucket}";r=0;t={math.floor(stop - now)}'
            raise _EmptyReply(429, {"RateLimit": state, "RateLimit-Policy": policy})

    def _get_tree(self, revision):
        tree = self.commits.get(self.head if revision == "main" else revision)
        if tree is None and (tree := self.tags.get(revision)) is None:
            raise _EmptyReply(404, {"X-Error-Code": "RevisionNotFound"})
        return tree

    def _describe_file(self, path, oid):
        entry = {"type": "file", "path": path, "size": len(self.blobs[oid]), "oid": oid[:40]}
        if oid in self.lfs_filenames:
            entry["lfs"] = {"oid": oid, "size": entry["size"], "pointerSize": 130}
        return entry

    def _paginate(self, entries, query, path):
        stop = (start := int(query.get("cursor", [0])[0])) + _PAGE_SIZE
        link = {"Link": f'<{self.url}{path}?cursor={stop}>; rel="next"'}
        return entries[start:stop], link if stop < len(entries) else {}

    def _choose_upload_mode(self, file):
        mode = "lfs" if b"\0" in base64.b64decode(file["sample"]) else "regular"
        is_ignored = bool(self.ignored_pattern and re.search(self.ignored_pattern, file["path"]))
        return {"path": file["path"], "uploadMode": mode, "shouldIgnore": is_ignored}

    def _apply_commit(self, header, *operations):
        self._spend_quota("commits")
        if header["value"].get("parentCommit", self.head) != self.head:
            raise _EmptyReply(412, {"X-Error-Message": "A commit has happened since."})
        tree = dict(self.commits[self.head])
        for key, value in (operation.values() for operation in operations):
            if key == "file":
                tree[value["path"]] = self._add_blob(data := base64.b64decode(value["content"]))
                self.uploaded_bytes += len(data)
            elif key == "lfsFile" and value["oid"] in self.blobs:
                tree[value["path"]] = value["oid"]
                self.lfs_filenames.setdefault(value["oid"], value["path"])
            elif not (key == "deletedFile" and tree.pop(value["path"], None)):
                raise _EmptyReply(404, {"X-Error-Code": "EntryNotFound"})
        if max(Counter(path.rpartition("/")[0] for path in tree).values()) > 10_000:
            raise _EmptyReply(400, {"X-Error-Message": "Too many files per directory."})
        self._add_commit(tree)

    def _add_blob(self, data):
        self.blobs[oid := hashlib.sha256(data).hexdigest()] = data
        return oid

    def _add_commit(self, tree):
        self.commits[os.urandom(20).hex()] = tree


class _HubHandler(Handler):
    def handle_request(self):
        body = self.rfile.read(size := int(self.headers["Content-Length"] or 0))
        if len(body) < size:  # the client was killed
            return
        try:
            hub = self.server.hub
            reply, headers = hub.handle_request(self.command, self.path, self.headers, body)
        except _EmptyReply as error:
            return self.send_body(b"{}", *error.args)
        data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_body(*self.select_range(data), headers)

    do_GET = do_HEAD = do_POST = do_PUT = handle_request


@contextmanager
def serve_hub():
    """Yield a `MockHub`. Until exit, this process and its children use it as the Hub."""
    from huggingface_hub import constants

    with (
        run_server(_HubHandler) as server,
        run_server(_HubHandler) as storage_server,
        pytest.MonkeyPatch.context() as patch,
    ):
        server.hub = storage_server.hub = hub = MockHub()
        hub.url, hub.storage_url = server.url, f"{storage_server.url}/storage"
        environment = {"HF_ENDPOINT": server.url, "HF_TOKEN": _TOKEN, "HF_HUB_DISABLE_XET": "1"}
        for name, value in environment.items():
            patch.setenv(name, value)
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        patch.delenv("HF_HUB_OFFLINE", raising=False)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        patch.setattr(constants, "ENDPOINT", server.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield hub


@contextmanager
def serve_s3():
    """Yield an S3 file system with the bucket `lab`. Until exit, AWS clients use this server."""
    import s3fs
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        **dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], os.devnull),
        "BOTO_CONFIG": os.devnull,
    }
    try:
        with pytest.MonkeyPatch.context() as patch:
            for name in [name for name in os.environ if name.startswith("AWS_")]:
                patch.delenv(name)
            for name, value in environment.items():
                patch.setenv(name, value)
            (filesystem := s3fs.S3FileSystem(skip_instance_cache=True)).mkdir("lab")
            yield filesystem
    finally:
        server.stop()
