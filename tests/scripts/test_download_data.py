"""The real command and the real huggingface_hub, against a stand-in for both hubs on loopback."""

import hashlib
import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.helpers import command, run

SCRIPT = "scripts/download_data.py"
LARGE, SMALL = b'{"text": "0123456789"}\n' * 600_000, b'{"conversations": []}\n'
NEWEST = {"pretrain_t2t_mini.jsonl": LARGE, "sft_t2t_mini.jsonl": SMALL}
OLDER_COMMIT = "9b06bee29c0d5685647ac11b0dcea9f572c5064a"
REVISIONS = {
    "main": NEWEST,
    "master": NEWEST,
    "v1": {"sft_t2t_mini.jsonl": b"older\n"},
    OLDER_COMMIT: {"sft_mini_512.jsonl": SMALL},
}


def checksum(data):
    """Large files are in LFS, and have a SHA-256. Small ones have git's hash."""
    return (
        hashlib.sha256(data) if data is LARGE else hashlib.sha1(b"blob %d\0" % len(data) + data)
    ).hexdigest()


class StandInHub(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        *_, revision, name = parts = url.path.split("/")
        self.server.tokens.add(self.headers.get("Authorization"))
        if self.server.moved and self.command == "GET" and self.headers["Host"].startswith("127"):
            self.server.tokens.clear()
            return self.send(308, b"", {"Location": f"http://localhost:{self.server.server_port}{self.path}"})
        if url.path == "/api/v1/datasets/gongjy/minimind_dataset":
            return self.send(200, json.dumps({"Data": {"Id": 7}}).encode())
        if url.path == "/api/v1/datasets/7/repo/tree":
            files = REVISIONS[parse_qs(url.query)["Revision"][0]].items()
            tree = [
                {"Path": n, "Type": "blob", "Size": len(d), "Sha256": hashlib.sha256(d).hexdigest()}
                for n, d in files
            ]
            return self.send(200, json.dumps({"Data": {"Files": tree}}).encode())
        if "tree" in parts and name in REVISIONS:
            tree = [
                {"type": "file", "path": n, "size": len(d), "oid": checksum(d)}
                for n, d in REVISIONS[name].items()
            ]
            return self.send(200, json.dumps(tree).encode())
        if "resolve" not in parts or name not in REVISIONS.get(revision, {}):
            return self.send(
                404, b"", {"X-Error-Code": "EntryNotFound" if revision in REVISIONS else "RevisionNotFound"}
            )
        return self.send_file(REVISIONS[revision][name], name)

    do_HEAD = do_GET

    def send_file(self, data, name):
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        headers = {"ETag": f'"{checksum(data)}"', "X-Repo-Commit": "c" * 40}
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        if self.command == "GET":
            self.server.transfers.append((name, start))
        self.send(206 if start else 200, data[start:][:: -1 if self.server.corrupt else 1], headers)

    def send(self, status, body, headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET" and self.server.stall and len(body) == len(LARGE):
            self.wfile.write(body[:-1000])
            self.server.stall.wait(60)
        elif self.command == "GET":
            self.wfile.write(body[: 5_000_000 if self.server.breaks else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), StandInHub)
    server.transfers, server.tokens, server.corrupt, server.stall = [], set(), False, None
    server.moved = server.breaks = False
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    settings = {"HF_ENDPOINT": address, "MODELSCOPE_ENDPOINT": address, "HF_HOME": str(tmp_path / "hf")}
    for name, value in {
        **settings,
        "HF_TOKEN": "made-up",
        "HF_HUB_OFFLINE": "0",
        "no_proxy": "127.0.0.1,localhost",
    }.items():
        monkeypatch.setenv(name, value)
    server.folder = tmp_path / "数据"
    server.download = lambda *flags, **options: run(SCRIPT, "--data_dir", server.folder, *flags, **options)
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("source", ["huggingface", "modelscope"])
def test_the_default_files_arrive_once(hub, source):
    assert hub.download("--source", source).stderr.count("verified by checksum") == 2
    assert {file.name: file.read_bytes() for file in hub.folder.iterdir()} == NEWEST
    hub.download("--source", source)
    assert len(hub.transfers) == 2
    assert ("Bearer made-up" in hub.tokens) == (source == "huggingface")


def test_a_killed_download_goes_on_where_it_stopped(hub):
    hub.stall, waiting = threading.Event(), threading.Event()
    with subprocess.Popen(command(SCRIPT, "pretrain_t2t_mini", "--data_dir", hub.folder)) as process:
        while process.poll() is None and not any(
            file.stat().st_size for file in hub.folder.glob(".*.partial")
        ):
            waiting.wait(0.05)
        process.kill()
    hub.stall.set()
    hub.stall = None
    (partial,) = hub.folder.iterdir()
    kept = partial.stat().st_size
    hub.download("pretrain_t2t_mini")
    assert kept > 0 and hub.transfers[-1] == ("pretrain_t2t_mini.jsonl", kept)
    assert [file.read_bytes() for file in hub.folder.iterdir()] == [LARGE]


def test_a_moved_file_is_followed_without_the_token_and_a_broken_connection_taken_up(hub):
    hub.moved = hub.breaks = True
    hub.download("pretrain_t2t_mini")
    assert [file.read_bytes() for file in hub.folder.iterdir()] == [LARGE]
    assert len(hub.transfers) == 3 and hub.tokens == {None}


@pytest.mark.parametrize("name", NEWEST)
def test_a_damaged_download_is_not_kept(hub, name):
    hub.corrupt = True
    assert "checksum" in hub.download(name, expect=1).stderr
    assert not list(hub.folder.iterdir())


@pytest.mark.parametrize("source", ["huggingface", "modelscope"])
def test_a_name_that_is_gone_lists_what_there_is(hub, source):
    message = hub.download("pretrain_t2t_mini", "sft_512", "--source", source, expect=2).stderr
    assert all(
        word in message for word in ("has no sft_512.jsonl", "sft_t2t_mini.jsonl", "13.8 MB", "--revision")
    )
    assert not hub.transfers


def test_an_old_name_leads_to_its_replacement_and_to_a_commit_that_holds_it(hub):
    message = hub.download("sft_mini_512", "--source", "modelscope", expect=2).stderr
    assert "sft_t2t_mini.jsonl replaces sft_mini_512.jsonl" in message
    assert "reported to hold sft_mini_512.jsonl. We have not verified" in message
    hub.download("sft_mini_512", "--source", "modelscope", *message.partition("To try it:")[2].split())
    assert (hub.folder / "sft_mini_512.jsonl").read_bytes() == SMALL


def test_a_commit_is_not_said_to_hold_more_than_was_reported(hub):
    message = hub.download("pretrain_hq", expect=2).stderr
    assert "pretrain_t2t_mini.jsonl replaces" in message and OLDER_COMMIT in message
    assert "reported to hold sft_mini_512.jsonl, so it may have pretrain_hq.jsonl" in message
    assert "reported" not in hub.download("pretrain_hq", "--revision", OLDER_COMMIT, expect=2).stderr


def test_another_revision_replaces_a_file_only_when_asked(hub):
    path = hub.folder / "sft_t2t_mini.jsonl"
    hub.download(path.name, "--revision", "v1")
    assert "--restart" in hub.download(path.name, expect=2).stderr
    assert path.read_bytes() == b"older\n"
    hub.download(path.name, "--restart")
    assert path.read_bytes() == SMALL
    assert "no revision 'v9'" in hub.download("--revision", "v9", expect=2).stderr


def test_a_name_cannot_lead_out_of_the_folder(hub):
    assert "not a file name" in hub.download("../a.jsonl", expect=2).stderr


def test_a_hub_that_is_down_suggests_the_other(hub):
    hub.shutdown()
    hub.server_close()
    assert "--source modelscope" in hub.download(expect=1).stderr
