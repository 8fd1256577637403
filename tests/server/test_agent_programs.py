"""The real codex and opencode, with the settings in docs/agents.md. `make test-agents` runs these."""

import json
import os
import re
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support.processes import ROOT
from tests.support.scripted import FLAGS, call_of, save_responder
from tests.support.servers import Server

PROGRAMS = os.environ.get("AGENT_PROGRAMS")
pytestmark = pytest.mark.skipif(not PROGRAMS, reason="needs make test-agents")

KEY = "secret"
ANSWER = "All is done."
PNG = bytes.fromhex(
    "89504e470d0a1a0a0000000d49484452000000010000000108060000001f15c489"
    "0000000d4944415478da63f8cfc0f01f00050001ff56c72f0d0000000049454e44ae426082"
)
PATCH = '*** Begin Patch\n*** Add File: patched.txt\n+é "quoted"\n*** End Patch\n'
# Each cue is in the task, or in the result of the call before it. So the answer comes only if every call has worked.
REPLIES = {
    "Task for codex": "<think>A command.</think>Running it." + call_of("exec_command", cmd="echo codex-$((6 * 7))"),
    "codex-42": call_of("goals__get_goal"),
    '"goal":null': call_of("view_image", path="dot.png"),
    "this model does not support images": ANSWER,
    "Task with a search": call_of("tool_search", query="spawn_agent"),
    "The tool multi_agent_v1__spawn_agent is loaded": call_of("apply_patch", input=PATCH),
    "A patched.txt": ANSWER,
    "Task for opencode": "<think>A shell.</think>Trying it." + call_of("bash", command="echo opencode-$((6 * 7))"),
    "opencode-42": call_of("read", filePath="dot.png"),
    "does not support image input": ANSWER,
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    interfaces = [name for name, stats in psutil.net_if_stats().items() if stats.isup]
    assert interfaces == ["lo"], "These programs contact their makers. Run them with make test-agents."
    model = save_responder(tmp_path_factory.mktemp("responder"), REPLIES, context=32768, characters_per_token=16)
    flags = (*FLAGS, "--served-model-name", "qwen", "gpt-5.5", "--api-key", KEY, "--enable-log-requests")
    with Server(model, *flags, key=KEY) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/dot.png").write_bytes(PNG)
    return tmp_path / "project"


def settings_in_the_docs(language, server):
    page = (ROOT / "docs/agents.md").read_text()
    return re.search(rf"```{language}\n(.*?)```", page, re.S)[1].replace("http://127.0.0.1:8000", server.url)


def run(command, project, stdin="", **variables):
    env = {"PATH": os.environ["PATH"], "HOME": str(project.parent), "DIST_ENGINE_KEY": KEY, **variables}
    return subprocess.run(command, cwd=project, env=env, input=stdin, capture_output=True, text=True, timeout=300)


def codex(server, project, task, *flags):
    (project.parent / ".codex").mkdir()
    (project.parent / ".codex/config.toml").write_text(settings_in_the_docs("toml", server))
    # Its own sandbox needs privileges that the test's namespace may lack, and the commands are the script's.
    flags = ("--skip-git-repo-check", "--sandbox", "danger-full-access", *flags)
    return run([Path(PROGRAMS, ".bin/codex"), "exec", *flags, "-"], project, stdin=task)


def opencode(server, project, task, model=None):
    settings = json.loads(settings_in_the_docs("json", server))
    if model is not None:
        settings["provider"]["dist-engine"]["models"]["qwen"] = model
    (project / "opencode.json").write_text(json.dumps(settings))
    # The package's own launcher is made by an install script, which is not run.
    program = min(Path(PROGRAMS).glob("opencode-linux-*/bin/opencode"))
    return run([program, "run", task], project, OPENCODE_DISABLE_MODELS_FETCH="1")


def test_codex_runs_a_command_calls_into_a_namespace_and_views_an_image(server, project):
    done = codex(server, project, "Task for codex")
    assert (done.returncode, done.stdout.strip()) == (0, ANSWER), done.stderr


def test_codex_searches_for_tools_and_applies_a_patch(server, project):
    """It offers tool search and its custom tool only to a model that it knows."""
    done = codex(server, project, "Task with a search", "--model", "gpt-5.5")
    assert (done.returncode, done.stdout.strip()) == (0, ANSWER), done.stderr
    assert (project / "patched.txt").read_text() == 'é "quoted"\n'


def test_codex_understands_that_a_prompt_is_too_long(server, project):
    assert "ran out of room in the model's context window" in codex(server, project, "word " * 120_000).stderr


@pytest.mark.parametrize(
    "model",
    [None, {"modalities": {"input": ["text", "image"], "output": ["text"]}}],
    ids=["as in the docs", "sending the image and asking for 32000 tokens"],
)
def test_opencode_runs_a_command_and_reads_an_image(server, project, model):
    done = opencode(server, project, "Task for opencode", model)
    assert (done.returncode, done.stdout.strip().splitlines()[-1:]) == (0, [ANSWER]), done.stderr
