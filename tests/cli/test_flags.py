import shlex
import subprocess
import sys

import pytest

from dist_engine.cli.flags import build, given_values
from dist_engine.cli.main import parser_for
from dist_engine.config.server import ApiSettings, ServerSettings
from dist_engine.config.settings import Settings
from dist_engine.errors import Refusal
from tests.support.processes import environment, run_command

YAML = "model: m\n\ntensor-parallel-size: 2\nmax_model_len: 32k\napi-key: 123\nserved-model-name: [a, 西]\n"


def read(line, kind=Settings):
    return build(kind, given_values(parser_for("serve").read(shlex.split(line))))


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        (
            "m -tp 4 -dcp 2 -dp=3",
            {"tensor_parallel_size": 4, "decode_context_parallel_size": 2, "data_parallel_size": 3},
        ),
        ("--model m --max_model_len=32k --dtype half", {"max_model_len": 32000, "dtype": "float16"}),
        ("--disable-log-requests m --no-enable-prefix-caching -O3", {"enable_prefix_caching": False}),
        ("m --attention-config.backend FLASHINFER", {"attention_backend": "FLASHINFER"}),
        ('m --attention-config \'{"backend": "x"}\' -cc.mode=3', {"attention_backend": "x"}),
        ("m --data-parallel-backend ray", {"distributed_executor_backend": "ray"}),
        (
            "m --hf-overrides.rope_scaling.factor 4 --hf-overrides.a b",
            {"hf_overrides": {"rope_scaling": {"factor": 4}, "a": "b"}},
        ),
    ],
)
def test_vllms_spellings_are_understood(line, wanted):
    assert read(line) == Settings(model="m", **wanted)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (
            "m --pipeline-parallel-size 2",
            "--pipeline-parallel-size 2 is not supported. Multiply --tensor-parallel-size",
        ),
        ("m --data-parallel-size-local 2", "--data-parallel-size-local is not supported.*ray"),
        ("--enable-lora m --lora-modules a=b c=d", "--enable-lora is not supported.*\n--lora-modules"),
        ("m --speculative-config '{}'", "--speculative-config is not supported"),
        ("m --speculative-config.method ngram", "--speculative-config is not supported"),
        ("m --kv-transfer-config '{}'", "--kv-transfer-config is not supported"),
        ("m --limit-mm-per-prompt '{}'", "Only text models"),
        ("m --quantization awq", "--quantization cannot be 'awq'"),
        ("m --tensor-paralel-size 2", "Did you mean --tensor-parallel-size"),
        ("m -tp 0", "--tensor-parallel-size cannot be '0'"),
        ("m --gpu-memory-utilization nan", "--gpu-memory-utilization cannot be"),
        ("-tp 2", "No model"),
    ],
)
def test_what_we_lack_is_refused_by_name(line, said):
    with pytest.raises(Refusal, match=said):
        read(line)


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_config_file_reads_the_same_however_it_was_saved_and_yields_to_the_command_line(tmp_path, encoding, ending):
    (tmp_path / "c.yaml").write_text(YAML, encoding, newline=ending)
    line = f"-tp 3 --config {tmp_path}/c.yaml"
    assert read(line) == Settings(model="m", tensor_parallel_size=3, max_model_len=32000)
    assert (read(line, ServerSettings).keys, read(line, ApiSettings).served_model_name) == (["123"], ("a", "西"))
    (tmp_path / "c.yaml").write_text(YAML + "max-num-seq: 4\n", encoding, newline=ending)
    with pytest.raises(Refusal, match="Did you mean --max-num-seqs"):
        read(line)


def test_the_server_listens_on_loopback_except_in_a_pod(monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    assert ServerSettings().address == "127.0.0.1"
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "10.0.0.1")
    assert (ServerSettings().address, ServerSettings(host="::1").address) == ("0.0.0.0", "::1")


@pytest.mark.parametrize("command", ["", "serve", "generate", "check", "plan", "bench"])
def test_help_imports_nothing_slow(command):
    words = [sys.executable, "-X", "importtime", "-m", "dist_engine", *command.split(), "--help"]
    done = subprocess.run(words, capture_output=True, text=True, env=environment())
    assert done.returncode == 0 and "usage: dist-engine" in done.stdout
    assert not {"torch", "transformers", "fastapi", "numpy"} & set(done.stderr.split())


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("-tp 7", "Use 1 to 6"),
        ("-tp 6 -dcp 4", "Use one of: 1, 2, 3, 6"),
        ("--max-model-len 513", "Use 512 or less"),
        ("--num-gpu-blocks-override 4", "set --max-model-len 64 or less"),
        ("--kv-cache-memory-bytes 100000G", "or less"),
        ("--hf-overrides.intermediate_size 1000000000000", "Too little memory for the weights"),
    ],
)
def test_an_impossible_start_is_refused_with_values_that_work(tiny, flags, said):
    done = run_command("generate", tiny(), "-p", "a", "--device", "cpu", "--skip-tokenizer-init", *flags.split())
    assert done.returncode == 2 and said in done.stderr and "Traceback" not in done.stderr


def test_an_unknown_model_is_refused(tmp_path):
    done = run_command("serve", tmp_path / "nothing", "--port", 0, "--device", "cpu")
    assert done.returncode == 2 and "is not a folder" in done.stderr and "Traceback" not in done.stderr
