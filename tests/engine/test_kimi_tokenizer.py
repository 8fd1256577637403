"""A vocabulary in Kimi's files, against the tiktoken library that Kimi's own code calls."""

import json
import shutil
from base64 import b64encode

import pytest
import tiktoken
from hypothesis import given
from hypothesis import strategies as st
from tiktoken._educational import bpe_train

from dist_engine.engine.kimi_tokenizer import PATTERN
from dist_engine.errors import Refusal
from tests.support.engines import start

TEXT = "They're HTTPServers, don'T 12345 西安abc有什么 好玩 naïve か한국어\r\n\n  x  = 1;\n\t🙂"
NAMED = {0: ("[BOS]", True), 1: ("[EOS]", True), 2: ("<|im_end|>", True), 11: ("<|tool_call_begin|>", False)}
# Merges that span the pattern's pieces, so that a wrong split gives other tokens.
RANKS = bpe_train(TEXT * 2, 320, r"[\s\S]{1,9}", visualise=None)
SPECIAL = {NAMED.get(n, [f"<|reserved_token_{320 + n}|>"])[0]: 320 + n for n in range(256)}
THEIRS = tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=RANKS, special_tokens=SPECIAL)


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    source, others = tiny("kimi_k25", vocab_size=576).path, shutil.ignore_patterns("tokenizer*")
    path = shutil.copytree(source, tmp_path_factory.mktemp("kimi") / "m", ignore=others)
    (path / "tiktoken.model").write_text("".join(f"{b64encode(token).decode()} {n}\n" for token, n in RANKS.items()))
    (path / "tokenization_kimi.py").write_text("raise SystemExit('the code of a checkpoint ran')")
    (path / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}<|im_end|>")
    config = {"tokenizer_class": "TikTokenTokenizer", "bos_token": "[BOS]", "eos_token": "[EOS]"}
    config["auto_map"] = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    config["added_tokens_decoder"] = {320 + n: {"content": x, "special": flag} for n, (x, flag) in NAMED.items()}
    (path / "tokenizer_config.json").write_text(json.dumps(config))
    return path


@pytest.fixture(scope="module")
def llm(folder):
    with start(folder, trust_remote_code=True) as llm:
        yield llm


@given(st.lists(st.sampled_from([*TEXT, *TEXT.split(" "), TEXT, "<|im_end|>", "<|reserved_token_575|>"])).map("".join))
def test_any_text_gets_tiktokens_ids(llm, text):
    ids = llm.get_tokenizer().encode(text)
    assert ids == THEIRS.encode(text, allowed_special="all")
    assert llm.get_tokenizer().decode(ids) == text


def test_chinese_case_changes_and_long_numbers_start_new_pieces(llm):
    text = "西安abc They're camelCase 12345"
    pieces = llm.get_tokenizer().backend_tokenizer.pre_tokenizer.pre_tokenize_str(text)
    wanted = ["西安", "abc", " They're", " camel", "Case", " ", "123", "45"]
    assert [text[start:stop] for _, (start, stop) in pieces] == wanted


def test_the_template_and_the_named_tokens_are_the_checkpoints(llm):
    (result,) = llm.chat([{"role": "user", "content": "a"}], use_tqdm=False)
    assert result.prompt_token_ids == [320, ord("a"), 322]
    assert llm.get_tokenizer().eos_token_id == 321
    assert llm.get_tokenizer().decode([322, 331], skip_special_tokens=True) == "<|tool_call_begin|>"


def test_a_vocabulary_that_is_cut_off_is_refused(folder, tmp_path):
    path = shutil.copytree(folder, tmp_path / "m")
    (path / "tiktoken.model").write_text("AA== 0\nAQ")
    with pytest.raises(Refusal, match="Cannot load the tokenizer"):
        start(path)
