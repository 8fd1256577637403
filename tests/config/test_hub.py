"""Downloads, from a stand-in for the hub on loopback."""

import hashlib
import json
import os
import shutil
import signal
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from safetensors.torch import save_file

from dist_engine.config.files import ModelFiles
from dist_engine.errors import Refusal
from tests.support.processes import pids_of, run_command
from tests.support.servers import Server

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    """Holds acme/gated, on the branch v2 alone."""

    def answer(self):
        _, resolves, rest = self.path.partition("/resolve/")
        revision, _, name = rest.partition("/")
        file, status, headers = self.server.folder / name, 200, {"X-Repo-Commit": COMMIT}
        self.server.requests.append(self.path)
        if self.server.is_down:
            status, headers = 503, {}
        elif self.headers.get("Authorization") != "Bearer hf_right":
            status, headers = 401, {"X-Error-Code": "GatedRepo"}
        elif resolves and revision not in ("v2", COMMIT):
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif not file.is_file():
            status, headers = 404, headers | {"X-Error-Code": "EntryNotFound"}
        data = file.read_bytes() if status == 200 else b""
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(data), "ETag": hashlib.sha1(data).hexdigest()}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET" and data:
            self.server.downloads[name] += 1
            self.wfile.write(data)

    do_GET = do_HEAD = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.downloads = shutil.copytree(tiny().path, tmp_path / "hub"), Counter()
        server.requests, server.is_down = [], False
        for stray in ("pytorch_model.bin", "consolidated.safetensors"):
            (server.folder / stray).write_text("large")
        server.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_TOKEN": "",
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def generate(hub, *flags, **env):
    return run_command("generate", "acme/gated", "--prompt", "a", "--device", "cpu", *flags, env=hub.env | env)


@pytest.mark.slow
def test_a_gated_revision_downloads_once_and_then_works_offline(hub, tmp_path):
    flags = ("--revision", "v2", "--download-dir", tmp_path / "models")
    done = generate(hub, *flags, "-dp", 2, HUGGING_FACE_HUB_TOKEN="hf_right")
    assert done.returncode == 0, done.stderr
    assert set(hub.downloads.values()) == {1}
    assert [name for name in hub.downloads if name.endswith((".bin", ".safetensors"))] == ["model.safetensors"]
    assert list((tmp_path / "models").glob(f"*/snapshots/{COMMIT}/model.safetensors"))
    assert generate(hub, *flags, HF_HUB_OFFLINE="1").returncode == 0


def test_what_the_hub_denies_is_refused_with_the_remedy(hub):
    for done, remedy in (
        (generate(hub), "HF_TOKEN"),
        (generate(hub, "--revision", "v3", HF_TOKEN="hf_right"), "--revision v3"),
    ):
        assert done.returncode == 2
        assert remedy in done.stderr and "Traceback" not in done.stderr


def test_a_repository_with_an_adapter_of_another_kind_is_refused_before_its_weights_download(hub):
    (hub.folder / "adapter_config.json").write_text('{"peft_type": "IA3"}')
    done = generate(hub, "--revision", "v2", HF_TOKEN="hf_right")
    assert done.returncode == 2 and "IA3" in done.stderr
    assert "model.safetensors" not in hub.downloads


@pytest.mark.slow
def test_an_index_is_fetched_for_a_cached_file_that_it_names(hub, tmp_path):
    """transformers leaves such a cache, since it stops at model.safetensors."""
    shutil.copytree(hub.folder, tmp_path / "home/hub/models--acme--gated/snapshots" / COMMIT)
    save_file({"mtp.fc.weight": torch.ones(3)}, hub.folder / "model_mtp.safetensors")
    index = {"lm_head.weight": "model.safetensors", "mtp.fc.weight": "model_mtp.safetensors"}
    (hub.folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    done = generate(hub, "--revision", "v2", HF_TOKEN="hf_right")
    assert done.returncode == 0, done.stderr
    assert hub.downloads["model_mtp.safetensors"] == 1


@pytest.mark.slow
def test_a_cached_sharded_model_starts_while_the_hub_is_down_and_restarts_without_asking_it(hub, tiny, tmp_path):
    # As `hf download` leaves a cache: with no record of the files that the model does not have.
    repository = tmp_path / "home/hub/models--acme--gated"
    snapshot = shutil.copytree(tiny().path, repository / "snapshots" / COMMIT, ignore=lambda *_: ["model.safetensors"])
    tiny().model.save_pretrained(snapshot, max_shard_size="100KB")
    (snapshot / "generation_config.json").unlink()
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    hub.is_down = True
    with Server("acme/gated", env=hub.env) as server:
        wanted = server.complete("abc").choices[0].text
        assert "the hub is down" in server.log
        assert [path for path in hub.requests if "acme" in path] == ["/acme/gated/resolve/main/config.json"]
        hub.requests.clear()
        (repository / "refs/main").write_text("b" * 40)  # the branch moves on
        os.kill(pids_of(server.status())[0], signal.SIGKILL)
        assert server.complete("abc").choices[0].text == wanted
        assert server.status()["replicas"][0]["restarts"] == 1 and not hub.requests


@pytest.mark.parametrize("weight_map", [["a.safetensors"], {"a": ["a.safetensors"]}, {}, None])
def test_a_malformed_weight_index_is_refused_by_name(tmp_path, weight_map):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(Refusal, match="model.safetensors.index.json .* weight_map must map"):
        ModelFiles(str(tmp_path)).weights("auto")
