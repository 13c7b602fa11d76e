"""The real Hub client, against a small Hub on loopback."""

import base64
import hashlib
import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import tiny
from huggingface_hub import constants, hf_api

from ctrlkit import ControlledModel, CtrlkitError
from ctrlkit.store.hub import locate
from ctrlkit.store.manifest import MANIFEST


def sha(content):
    return hashlib.sha1(content if isinstance(content, bytes) else repr(content).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, headers=()):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        self.server.paths.append(path := urlsplit(self.path).path)
        parts = path.removeprefix("/api/models").strip("/").split("/")
        name, rest = "/".join(parts[:2]), parts[2:]
        if not (repo := self.server.repos.get(name)):
            return self.reply({"error": "Repository not found"}, 404, {"X-Error-Code": "RepoNotFound"})
        commits = {sha(files): files for files in repo["commits"]} | {"main": repo["commits"][-1]}
        files = commits[rest[1] if rest else "main"]
        if rest[:1] == ["resolve"]:
            if (content := files.get(rest[2])) is None:
                return self.reply(b"", 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": sha(files)})
            return self.reply(content, headers={"ETag": sha(content), "X-Repo-Commit": sha(files)})
        if rest[:1] == ["tree"]:
            if rest[2:]:
                return self.reply([])
            return self.reply(
                [{"type": "file", "path": n, "size": len(c), "oid": sha(c)} for n, c in files.items()]
            )
        siblings = [{"rfilename": each} for each in files]
        self.reply({"id": name, "sha": sha(files), "private": repo["private"], "siblings": siblings})

    do_HEAD = do_GET

    def do_POST(self):
        self.server.paths.append(self.path)
        lines = self.rfile.read(int(self.headers["Content-Length"])).splitlines()
        first, *others = map(json.loads, lines)
        if self.path == "/api/validate-yaml":
            return self.reply({})
        if self.path == "/api/repos/create":
            name = f"{first['organization']}/{first['name']}"
            if not name.startswith("ada/"):
                return self.reply({"error": "You may not write here"}, 403)
            status = 409 if name in self.server.repos else 200
            private = first.get("private") or first.get("visibility") == "private"
            self.server.repos.setdefault(name, {"private": private, "commits": [{".gitattributes": b""}]})
            return self.reply({"url": f"{self.server.url}/{name}"}, status)
        if "/preupload/" in self.path:
            modes = [
                {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in first["files"]
            ]
            return self.reply({"files": modes})
        name = "/".join(self.path.split("/")[3:5])
        commits = self.server.repos[name]["commits"]
        commits.append(
            commits[-1] | {o["value"]["path"]: base64.b64decode(o["value"]["content"]) for o in others}
        )
        self.reply(
            {
                "commitUrl": f"{self.server.url}/{name}/commit/{sha(commits[-1])}",
                "commitOid": sha(commits[-1]),
            }
        )


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.url, server.repos, server.paths = f"http://127.0.0.1:{server.server_port}", {}, []
    settings = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_TOKEN_PATH": str(tmp_path / "token"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    # Each library shares one client, which keeps the address that it was made with.
    monkeypatch.setattr(hf_api.api, "endpoint", server.url)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)
    monkeypatch.setenv("HF_TOKEN", "not-a-real-token")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    resolve = socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        if host != "127.0.0.1":
            pytest.fail(f"A test tried to reach {host}.")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(scope="module")
def trained(base, tmp_path_factory):
    return tiny.train_toy(base, tmp_path_factory.mktemp("pushed"), max_steps=2)


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "mine")


def test_a_pushed_checkpoint_answers_the_same_from_its_id(hub, folder, cli):
    model = tiny.open_toy(folder)
    assert model.push_to_hub("ada/dials") == f"{hub.url}/ada/dials"
    expected = model.generate("the cat?", {"word_count": 5}, max_tokens=8).text
    assert tiny.open_toy("ada/dials").generate("the cat?", {"word_count": 5}, max_tokens=8).text == expected
    asked = "the cat?", "--set", "word_count=5", "--max-tokens", 8, "--device", "cpu", "--json"
    assert json.loads(cli("generate", "ada/dials", *asked).stdout)["text"] == expected


def test_a_push_is_private_and_holds_only_the_checkpoint(hub, folder, base, cli):
    own = {path.name for path in folder.iterdir()} - {".lock"}
    (folder / "evaluations").mkdir()
    for name in (".env", "rows.jsonl", "notes.md", "evaluations/samples.jsonl"):
        (folder / name).write_text("private")
    cli("push", folder, "ada/dials")
    files = hub.repos["ada/dials"]["commits"][-1]
    assert hub.repos["ada/dials"]["private"]
    assert set(files) == own | {".gitattributes"}
    assert b'from_pretrained("ada/dials")' in files["README.md"]
    assert not any(base.encode() in content for content in files.values())


def test_a_push_neither_publishes_nor_overwrites_unasked(hub, folder, cli):
    cli("push", folder, "ada/open", "--public")
    assert not hub.repos["ada/open"]["private"]
    assert "is public" in cli("push", folder, "ada/open", "--overwrite", fails=True).stderr
    assert "already holds files" in cli("push", folder, "ada/open", "--public", fails=True).stderr
    assert len(hub.repos["ada/open"]["commits"]) == 2
    (folder / "README.md").write_text("Edited.")
    cli("push", folder, "ada/open", "--public", "--overwrite")
    assert (locate("ada/open") / "README.md").read_text() == "Edited."
    earlier = sha(hub.repos["ada/open"]["commits"][1])
    assert locate(f"ada/open@{earlier}") == locate("ada/open", earlier) != locate("ada/open")


def test_a_refused_push_says_what_to_do(folder, cli):
    assert "hf auth login" in cli("push", folder, "bob/dials", fails=True).stderr


def test_an_adapter_on_a_local_base_is_not_published(hub, base, tmp_path):
    model = tiny.open_toy(tiny.train_toy(base, tmp_path / "lora", max_steps=1, full=False), load=False)
    with pytest.raises(CtrlkitError, match="nobody else could load it"):
        model.push_to_hub("ada/dials", private=False)
    assert not hub.paths
    model.push_to_hub("ada/dials")
    assert tiny.open_toy("ada/dials").manifest.adapter


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"files": {"../outside.txt": {}}}, "lists the file"),
        ({"files": {"*": {}}}, "lists the file"),
        ({"files": {"config.json": {"sha256": ""}}}, "cut short or changed"),
        ({"adapter": True}, "adapter_model.safetensors is missing"),
    ],
)
def test_a_damaged_checkpoint_is_not_pushed(hub, folder, cli, change, message):
    (folder / MANIFEST).write_text(json.dumps(json.loads((folder / MANIFEST).read_text()) | change))
    assert message in cli("push", folder, "ada/dials", fails=True).stderr
    assert not hub.paths


def test_only_the_checkpoint_is_fetched_and_it_opens_offline(hub, folder, cli, monkeypatch):
    cli("push", folder, "ada/dials")
    hub.repos["ada/dials"]["commits"][-1]["huge.gguf"] = b"other"
    fetched = locate("ada/dials")
    assert not (fetched / "huge.gguf").exists()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert tiny.open_toy("ada/dials", load=False).folder == fetched


def test_a_base_model_on_the_hub_is_pinned_to_its_commit(hub, base, tmp_path):
    first, later = (
        {path.name: path.read_bytes() for path in Path(folder).iterdir()}
        for folder in (base, tiny.make_base(tmp_path / "later", hidden_size=32))
    )
    hub.repos["ada/base"] = {"private": False, "commits": [first]}
    folder = tiny.train_toy("ada/base", tmp_path / "lora", max_steps=1, full=False)
    before = tiny.open_toy(folder).generate("the cat?", max_tokens=8)

    hub.repos["ada/base"]["commits"].append(later)
    shutil.rmtree(tmp_path / "cache")
    model = tiny.open_toy(folder)
    assert model.manifest.base_revision == sha(first)
    assert model.generate("the cat?", max_tokens=8) == before


def test_another_kind_of_model_is_refused_before_its_weights_are_fetched(hub):
    hub.repos["ada/plain"] = {"private": False, "commits": [{"model.safetensors": b"weights"}]}
    with pytest.raises(CtrlkitError, match="isn't a ctrlkit checkpoint"):
        ControlledModel.from_pretrained("ada/plain")
    assert not any("model.safetensors" in path for path in hub.paths)


@pytest.mark.parametrize("typed", ["runs/wrod_count", "mine/typo", "typo", "./a/b", "../a", "a/b/c", "/a/b"])
def test_a_mistyped_folder_never_reaches_the_hub(hub, folder, cli, typed):
    assert "doesn't exist" in cli("generate", typed, "Hi", fails=True).stderr
    assert not hub.paths


def test_an_unknown_id_names_both_readings(cli):
    assert "not a folder here, and can't be fetched" in cli("generate", "rnus/x", "Hi", fails=True).stderr


def test_the_scheme_reaches_an_id_that_a_folder_hides(folder, cli, tmp_path):
    cli("push", folder, "ada/dials")
    (tmp_path / "ada").mkdir()
    assert locate("hf://ada/dials").is_relative_to(tmp_path / "cache")


def test_evaluating_an_id_writes_here_and_not_in_the_cache(folder, cli, jsonl, tmp_path):
    cli("push", folder, "ada/dials")
    quick = "--reference", "none", "--max-tokens", 4, "--device", "cpu"
    cli("evaluate", "ada/dials", "--data", jsonl(tiny.toy_rows(2)), *quick)
    assert list(tmp_path.rglob("evaluations")) == [tmp_path / "evaluations"]
