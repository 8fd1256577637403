import json
import re
import subprocess
import sys
from dataclasses import fields

import pytest

from dist_engine import LLM
from dist_engine.cli.flags import given_values
from dist_engine.cli.main import parser_for, run
from dist_engine.config import vllm
from dist_engine.config.arguments import SERVE_OPTIONS
from dist_engine.config.options import flag
from dist_engine.config.server import ApiSettings, ServerSettings
from dist_engine.config.settings import Settings
from dist_engine.errors import Refusal
from tests.support.flag_reference import VLLM_FLAGS, vllm_flag_counts
from tests.support.launch import read
from tests.support.processes import ROOT, environment, run_command

pytestmark = pytest.mark.usefixtures("model_m")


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
        ("m --max-model-len auto --tokenizer-mode hf", {"max_model_len": -1, "tokenizer_mode": "hf"}),
        ("m --max-model-len -1 -ep --quantization None", {"max_model_len": -1, "enable_expert_parallel": True}),
        ("m --device-memory-utilization .5 -ac.backend x", {"gpu_memory_utilization": 0.5, "attention_backend": "x"}),
        (
            "m --hf-overrides.a=False --hf-overrides.b 2K --hf-overrides.c+ x,y",
            {"hf_overrides": {"a": False, "b": 2048, "c": ["x", "y"]}},
        ),
        ("m --load-format fastsafetensors", {"load_format": "safetensors"}),
        ("m --load-format hf --tokenizer-mode mistral", {"tokenizer_mode": "mistral"}),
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
            "m --prefill-context-parallel-size 2",
            "--prefill-context-parallel-size 2 is not supported. Drop it",
        ),
        ("m --data-parallel-hybrid-lb", "--data-parallel-hybrid-lb is not supported.*--headless"),
        ("--enable-scale-out m --lora-dtype float16", "--enable-scale-out is not supported.*\n--lora-dtype"),
        ("m --enable-scale-out", "--enable-scale-out is not supported"),
        ("m --enable-mm-embeds", "Only text and images"),
        ("m --quantization gguf", "--quantization cannot be 'gguf'"),
        ("m --tensor-paralel-size 2", "Did you mean --tensor-parallel-size"),
        ("m -tp 0", "--tensor-parallel-size cannot be '0'"),
        ("m --gpu-memory-utilization nan", "--gpu-memory-utilization cannot be"),
        ("m --max-model-len 0", "--max-model-len cannot be 0"),
        ("m --tokenizer-mode slow", "--tokenizer-mode cannot be 'slow'"),
        ("m --trust-remote-code --code-revision abc", "--code-revision is not supported. Use --revision"),
        ("m --no-enable-prompt-tokens-details", "--enable-prompt-tokens-details cannot be turned off"),
        ("m -ac.use_non_causal true", "--attention-config .* is not supported"),
        ("-tp 2", "No model"),
    ],
)
def test_what_we_lack_is_refused_by_name(line, said):
    with pytest.raises(Refusal, match=said):
        read(line)


@pytest.mark.parametrize("command", ["serve", "check"])
def test_every_flag_of_vllm_is_known_with_its_arity_and_is_accepted_or_refused_by_name(command):
    parser = parser_for(command)
    assert len(VLLM_FLAGS) == 339
    for arity, long, *others in VLLM_FLAGS:
        for name in (long, *others):
            values = {"switch": [], "one": ["7"], "many": ["7", "8"], "optional": ["7"]}[arity]
            # The model comes last where it can, so that a flag which takes too many words takes the model.
            words = ["m", name, *values] if arity in ("many", "optional") else [name, *values, "m"]
            arguments = parser.read(words)
            assert (arguments.named_model, arguments.problems) == ("m", []), name
            if long != "--model":
                refusal = refusal_of(given_values, arguments)
                assert not refusal or long in refusal or long in REFUSED_AS, name
                assert REFUSED_AS.get(long, "") in refusal


# 7 is no value for these, and the refusal names the setting that they stand for.
REFUSED_AS = {
    "--data-parallel-backend": "--distributed-executor-backend",
    "--device-memory-utilization": "--gpu-memory-utilization",
}


def refusal_of(function, *arguments):
    try:
        function(*arguments)
    except Refusal as refusal:
        return str(refusal)
    return ""


@pytest.mark.parametrize("page", ["README.md", "docs/from-vllm.md"])
def test_the_docs_count_vllms_flags_correctly(page):
    assert vllm_flag_counts() in " ".join((ROOT / page).read_text().split())


def test_every_flag_that_a_hint_recommends_is_one_of_ours():
    ours = {flag(item.name) for kind in SERVE_OPTIONS for item in fields(kind)}
    recommended = {name for each in vllm.FOREIGN.values() for name in re.findall(r"--[a-z-]+", each.text)}
    assert recommended and recommended <= ours
    assert not ours & set(map(flag, vllm.FOREIGN))


def test_a_flag_that_changes_nothing_gets_one_line(caplog):
    caplog.set_level("INFO", "dist_engine")
    line = "m --skip-mm-profiling --mm-encoder-tp-mode data -pcp 1 --no-enable-scale-out --kernel-config.a=False"
    assert read(line) == Settings(model="m")
    assert [" changes nothing here: " in message for message in caplog.messages] == [True] * 5


def test_a_refusal_does_not_repeat_a_token():
    assert "hf_secret" not in (refusal := refusal_of(read, "m --hf-token hf_secret")) and "HF_TOKEN" in refusal


def test_no_hint_recommends_one_tool_format_in_place_of_another():
    assert read("m --tool-call-parser qwen3_coder", ApiSettings).tool_call_parser == "qwen3_coder"
    for line in ("m --tool-call-parser pythonic", "m --enable-auto-tool-choice"):
        refusal = refusal_of(read, line)
        assert "qwen3_coder" in refusal and "kimi_k2" in refusal and refusal.count("hermes") == 1
        assert len(refusal.splitlines()) == 1


BLOCKERS = ["--enable-scale-out is not", "--dtype cannot be", "--block-size cannot be"]


@pytest.mark.parametrize("command", ["serve", "check", "generate -p a"])
def test_all_blockers_come_together_and_the_architecture_first(command, model_m):
    flags = "--tensor-paralel-size 2 --enable-scale-out --dtype int4 --block-size 0 --reasoning-parser x"
    wanted = ["no flag --tensor-paralel-size", *BLOCKERS, "--reasoning-parser cannot be"]
    refusal = refusal_of(run, f"{command} m {flags} -tp 7".split())
    assert refusal.startswith("--tensor-parallel-size 7 is more than") and all(each in refusal for each in wanted)
    (model_m / "config.json").write_text(json.dumps({"architectures": ["Unheard"]}))
    refusal = refusal_of(run, f"{command} m {flags}".split())
    assert refusal.startswith("Architecture Unheard is not supported") and all(each in refusal for each in wanted)


def test_llm_also_names_all_blockers(model_m):
    (model_m / "config.json").write_text(json.dumps({"architectures": ["Unheard"]}))
    with pytest.raises(Refusal, match="^Architecture Unheard") as refusal:
        LLM("m", enable_scale_out=True, dtype="int4", block_size=0, max_num_seq=2, port=1)
    assert all(each in str(refusal.value) for each in [*BLOCKERS, "Did you mean 'max_num_seqs'", "'port' is for"])


def test_one_mistake_makes_no_second_complaint():
    assert len(refusal_of(read, "m -tp two -dcp 2").splitlines()) == 1
    assert refusal_of(read, "--tensor-paralel-size 2 m").splitlines() == [
        "There is no flag --tensor-paralel-size. Did you mean --tensor-parallel-size?"
    ]


def test_endpoints_without_an_access_log_are_split_at_commas():
    settings = read("m --disable-access-log-for-endpoints='/health, /v1/models,'", ServerSettings)
    assert settings.disable_access_log_for_endpoints == ("/health", "/v1/models")


def test_allowed_origins_are_one_json_list():
    settings = read("""--allowed-origins '["https://a.example", "https://b.example"]' m""", ServerSettings)
    assert settings.allowed_origins == ("https://a.example", "https://b.example")


def test_the_server_listens_on_loopback_except_in_a_pod(monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    assert ServerSettings().address == "127.0.0.1"
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "10.0.0.1")
    assert (ServerSettings().address, ServerSettings(host="::1").address) == ("0.0.0.0", "::1")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "fd00::1")
    assert ServerSettings().address == "::"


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
