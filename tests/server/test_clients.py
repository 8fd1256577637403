"""Programs that people point at a server. They run if they are on the PATH."""

import json
import shutil
import subprocess

import pytest

from tests.support.checkpoints import SMOLLM
from tests.support.processes import environment
from tests.support.servers import Server

QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome", "Oslo"]),
    ("Water freezes into", ["ice", "steam", "sand"]),
    ("The 31st prime number is", ["127", "113", "131"]),
    ("The capital of Burkina Faso is", ["Ouagadougou", "Accra", "Paris"]),
    ("西安位于", ["陕西", "广东", "山西"]),
    ("17 times 23 equals", ["391", "40", "371"]),
]
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0, "metric": "acc"},
    "score": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric": "bits_per_byte",
    },
}


@pytest.fixture(scope="module")
def server():
    with Server(SMOLLM, "--served-model-name", SMOLLM) as running:
        yield running


def run(*words, cwd):
    env = environment(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", HF_DATASETS_CACHE=str(cwd / "cache"))
    done = subprocess.run(list(map(str, words)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


@pytest.mark.skipif(not shutil.which("lm_eval"), reason="needs lm-eval")
def test_lm_eval_scores_the_server_as_it_scores_transformers(server, tmp_path):
    (tmp_path / "data.json").write_text(json.dumps([{"text": text, "choices": choices} for text, choices in QUESTIONS]))
    for name, task in TASKS.items():
        data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "data.json"}}, "test_split": "test"}
        task = {"task": name, "doc_to_text": "text", **data, **task}
        task["metric_list"] = [{"metric": task.pop("metric")}]
        (tmp_path / f"{name}.yaml").write_text(json.dumps(task))

    def scores(kind, arguments):
        flags = ("--tasks", ",".join(TASKS), "--include_path", ".", "--output_path", kind, "--device", "cpu")
        run("lm_eval", "--model", kind, "--model_args", arguments, *flags, cwd=tmp_path)
        results = json.loads(next((tmp_path / kind).rglob("results*.json")).read_text())["results"]
        return results["choose"]["acc,none"], results["score"]["bits_per_byte,none"]

    ours = scores("local-completions", f"model={SMOLLM},base_url={server.url}/v1/completions")
    assert ours == pytest.approx(scores("hf", f"pretrained={SMOLLM},dtype=float32"), abs=1e-4)
    assert 0 < ours[0] < 1


@pytest.mark.skipif(not shutil.which("guidellm"), reason="needs guidellm")
def test_guidellm_completes_a_run(server, tmp_path):
    before = server.metric("vllm:request_success_total", finished_reason="length")
    run(
        *("guidellm", "run", "--backend", f"kind=openai_http,target={server.url}", "--profile", "kind=synchronous"),
        *(
            "--data",
            "kind=synthetic_text,prompt_tokens=16,output_tokens=4",
            "--constraint",
            "kind=max_requests,count=5",
        ),
        *("--output", "kind=json,path=report.json"),
        cwd=tmp_path,
    )
    totals = json.loads((tmp_path / "report.json").read_text())["benchmarks"][0]["metrics"]["request_totals"]
    assert totals["errored"] == 0 < totals["successful"]
    assert server.metric("vllm:request_success_total", finished_reason="length") == before + 5
