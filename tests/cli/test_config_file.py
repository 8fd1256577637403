from pathlib import Path

import pytest

from dist_engine.config.server import ApiSettings, ServerSettings
from dist_engine.config.settings import Settings
from dist_engine.errors import Refusal
from tests.support.launch import read

pytestmark = pytest.mark.usefixtures("model_m")
YAML = "model: m\n\ntensor-parallel-size: 2\nmax_model_len: 32k\napi-key: 123\nserved-model-name: [a, 西]\n"


def read_file(text, flags="", kind=Settings):
    Path("c.yaml").write_text(text)
    return read(f"m --config c.yaml {flags}", kind)


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_config_file_reads_the_same_however_it_was_saved_and_yields_to_the_command_line(tmp_path, encoding, ending):
    (tmp_path / "c.yaml").write_text(YAML, encoding, newline=ending)
    line = f"-tp 3 --config {tmp_path}/c.yaml"
    assert read(line) == Settings(model="m", tensor_parallel_size=3, max_model_len=32000)
    assert (read(line, ServerSettings).keys, read(line, ApiSettings).served_model_name) == (["123"], ("a", "西"))
    (tmp_path / "c.yaml").write_text(YAML + "max-num-seq: 4\n", encoding, newline=ending)
    with pytest.raises(Refusal, match="Did you mean --max-num-seqs"):
        read(line)


@pytest.mark.parametrize("word", ["0123456", "3.10", "1e3", "1_000", "0x1F", "12:30", "2024-01-02", "no", "True", "="])
def test_a_word_stays_as_it_is_written(word):
    text = f"api-key: {word}\nserved-model-name: [a, {word}]\nresponse-role: {word}"
    assert read_file(text, kind=ServerSettings).keys == [word]
    assert read_file(text, kind=ApiSettings) == ApiSettings(served_model_name=("a", word), response_role=word)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("block-size: 010\ngpu-memory-utilization: .5", {"block_size": 10, "gpu_memory_utilization": 0.5}),
        ("max-model-len: 32_768\ndevice-ids: [0, 1]", {"max_model_len": 32768, "device_ids": (0, 1)}),
        ("enforce-eager: Yes\nenable-prefix-caching: 'off'", {"enforce_eager": True, "enable_prefix_caching": False}),
        ("no-enable-prefix-caching: true\nenable-lora: false", {"enable_prefix_caching": False}),
        ("revision: null\ntokenizer:\nblock-size: ~\nenforce-eager: null\nlora-modules: []", {}),
        ("revision: 'null'\nseed: 1\nseed: 1", {"revision": "null", "seed": 1}),
        ("<<: {seed: 1, block-size: 4}\nseed: 2", {"seed": 2, "block_size": 4}),
        ("---\n# nothing yet\n", {}),
        (
            "hf-overrides:\n  a: {theta: 1e6, n: 4, id: 007, text: '4', on: no, p: .5, x: null, all: [1, y2]}",
            {
                "hf_overrides": {
                    "a": {"theta": 1e6, "n": 4, "id": "007", "text": "4", "on": False, "p": 0.5, "x": None}
                    | {"all": [1, "y2"]}
                }
            },
        ),
        ("""hf-overrides: '{"a": "1", "b": 2}'""", {"hf_overrides": {"a": "1", "b": 2}}),
        ("""hf-overrides: {"a": "1", "b": 2}""", {"hf_overrides": {"a": "1", "b": 2}}),
        ("hf-overrides.a.b: 1\nhf-overrides.c: d", {"hf_overrides": {"a": {"b": 1}, "c": "d"}}),
    ],
)
def test_a_value_means_what_it_would_on_the_command_line(text, wanted):
    assert read_file(text) == Settings(model="m", **wanted)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("seed: 1\nport: 2\nseed: 3", "line 3: seed is already set on line 1"),
        ("max-model-len: 1\nmax_model_len: 2", "line 2: max_model_len conflicts"),
        ("enforce-eager: true\nno-enforce-eager: true", "line 2: no-enforce-eager conflicts"),
        ("hf-overrides:\n  a: 1\n  a: 2", "line 3: a is already set on line 2"),
        ("enforce-eager:", "--enforce-eager is a switch"),
        ("enable-lora: maybe", "--enable-lora is a switch"),
        ("api-key: !secret", "line 1: a value that starts with ! needs quotes"),
        ("chat-template: {{ messages }}", "needs quotes"),
        ("block-size: [1, 2]", "--block-size cannot be"),
        ("block-size: true", "--block-size cannot be 'true'"),
        ("hf-overrides: &a {b: *a}", "nested too deeply"),
        ("api-key: secret: x", "cannot be read. Line 1"),
    ],
)
def test_what_is_ambiguous_is_refused(text, said):
    with pytest.raises(Refusal, match=said) as refusal:
        read_file(text)
    assert "secret" not in str(refusal.value)


def test_the_command_line_wins_over_another_name_in_the_file():
    assert read_file("attention-config: {backend: a}", "--attention-backend b").attention_backend == "b"
    assert read_file("attention-backend: a", "-ac.backend b").attention_backend == "b"


@pytest.mark.parametrize("empty", ['""', "", "null", "[]", '[""]', "# a comment"])
def test_an_empty_key_in_the_file_leaves_the_environments_in_force(empty, monkeypatch, caplog):
    assert read_file(f"api-key: {empty}", kind=ServerSettings).keys == [] and "requests need no key" in caplog.text
    monkeypatch.setenv("VLLM_API_KEY", "set\n")
    assert read_file(f"api-key: {empty}", kind=ServerSettings).keys == ["set"]


def test_an_empty_key_on_the_command_line_switches_no_other_off(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "set")
    assert read("m --api-key ''", ServerSettings).keys == ["set"]
    assert read("m --api-key a --api-key ''", ServerSettings).keys == ["a"]
    assert read_file("api-key: a", "--api-key ''", ServerSettings).keys == ["a"]
    assert read_file("api-key: a", "--api-key b", ServerSettings).keys == ["b"]
