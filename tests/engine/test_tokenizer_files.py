"""Tokenizer files, against the libraries that wrote them: `tokenizers` and `mistral_common`."""

import json
import shutil
from importlib.resources import files

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from dist_engine import SamplingParams
from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from dist_engine.engine.tokenizer import Tokenizer
from tests.support.engines import start

TEXTS = ["Hello world, 你好", "नमस्ते दुनिया", "สวัสดีชาวโลก", "  two spaces\n\nand 12345"]
# Unlike Qwen2's pattern, it keeps a letter's marks in its word.
KEEPS_MARKS = r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
WEATHER = {
    "type": "function",
    "function": {"name": "weather", "description": "Looks it up.", "parameters": {"type": "object", "properties": {}}},
}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Is it cold in Oslo?"}]
TOOL_LOOP = [
    CHAT[1],
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": CALL["id"], "content": "snow"},
]


def without_tokenizer(model, folder):
    return shutil.copytree(model.path, folder / "model", ignore=shutil.ignore_patterns("tokenizer*", "chat_template*"))


def load(folder, **settings):
    return Tokenizer.of(resolve(Settings.of({"model": folder, **settings}), "cpu"))


def byte_level_bpe():
    backend = tokenizers.Tokenizer(models.BPE())
    split = pre_tokenizers.Split(tokenizers.Regex(KEEPS_MARKS), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, special_tokens=["<end>"], show_progress=False)
    backend.train_from_iterator(TEXTS, trainer)
    return backend


@pytest.mark.parametrize(
    ("family", "label"), [("llama", "LlamaTokenizerFast"), ("qwen3_5", "Qwen2Tokenizer"), ("qwen2", "GPT2Tokenizer")]
)
def test_tokenizer_json_keeps_its_own_pipeline_under_any_label(tiny, tmp_path, family, label):
    folder, backend = without_tokenizer(tiny(family), tmp_path), byte_level_bpe()
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": label, "eos_token": "<end>"}))
    tokenizer = load(folder)
    for text in TEXTS:
        ids = tokenizer.encode(text)
        assert ids == backend.encode(text).ids
        assert b"".join(map(tokenizer.token_bytes, ids)).decode() == text
    assert tokenizer.eos_token_id == backend.token_to_id("<end>")


def test_a_template_among_the_processors_files_is_found(tiny, tmp_path):
    folder = shutil.copytree(tiny().path, tmp_path / "model", ignore=shutil.ignore_patterns("chat_template*"))
    (folder / "chat_template.json").write_text('{"chat_template": "{{ messages[0].content }}!"}')
    assert load(folder).pretrained.apply_chat_template(CHAT, tokenize=False) == "Be brief.!"


@pytest.fixture(scope="module", params=["v3", "v7"])
def tekken(request, tmp_path_factory):
    """A published vocabulary, cut to its first tokens so that it converts quickly. Each version has its chat format."""
    pytest.importorskip("mistral_common")
    saved = json.loads((files("mistral_common") / "data/tekken_240911.json").read_text())
    saved["vocab"] = saved["vocab"][:3000]
    saved["config"] |= {"version": request.param, "num_vocab_tokens": 3000, "default_vocab_size": 4000}
    path = tmp_path_factory.mktemp("tekken") / "tekken.json"
    path.write_text(json.dumps(saved))
    return path


@pytest.mark.parametrize("mode", ["auto", "mistral"])
def test_tekken_json_gives_the_tokens_of_mistrals_own_library(tiny, tekken, tmp_path, mode):
    """Under `auto` it is the only tokenizer file, and under `mistral` it wins over another."""
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    model, theirs = tiny("mistral", vocab_size=4000), MistralTokenizer.from_file(tekken)
    folder = without_tokenizer(model, tmp_path) if mode == "auto" else shutil.copytree(model.path, tmp_path / "model")
    shutil.copy(tekken, folder)
    params = SamplingParams(max_tokens=1)
    with start(folder, tokenizer_mode=mode) as llm:
        for text, result in zip(TEXTS, llm.generate(TEXTS, params, use_tqdm=False), strict=True):
            assert result.prompt_token_ids == theirs.instruct_tokenizer.tokenizer.encode(text, bos=True, eos=False)
        for messages, tools in ((CHAT, None), (TOOL_LOOP, [WEATHER])):
            (result,) = llm.chat(messages, params, tools=tools, use_tqdm=False)
            wanted = theirs.encode_chat_completion(ChatCompletionRequest.from_openai(messages, tools=tools))
            assert result.prompt_token_ids == wanted.tokens


def test_tokenizer_json_serves_beside_tekken_json_by_default(tiny, tekken, tmp_path):
    folder = shutil.copytree(tiny("mistral").path, tmp_path / "model")
    shutil.copy(tekken, folder)
    wanted = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXTS[0]).ids
    assert load(folder).encode(TEXTS[0]) == wanted
