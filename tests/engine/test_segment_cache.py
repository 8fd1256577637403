"""Tokenizing by cached segments, against a whole pass of transformers' tokenizers."""

import argparse
import inspect
import json
import pickle
import random
from array import array
from base64 import b64encode
from functools import cache
from importlib.resources import files

import pytest
import tokenizers
import transformers
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers, processors, trainers

from dist_engine import SamplingParams
from dist_engine.config.files import ModelFiles
from dist_engine.engine import segment_cache
from dist_engine.engine.kimi_tokenizer import load_kimi_tokenizer
from dist_engine.engine.segment_cache import SegmentCache
from dist_engine.engine.segment_cuts import SegmentCutter
from dist_engine.engine.tokenizer import Tokenizer
from tests.support.checkpoints import SMOLLM
from tests.support.engines import start

TAGS = ["<s>", "</s>", "<|end|>", "[INST]", "<think>", "<｜a▁b｜>"]
# Added tokens that overlap a tag, extend one, hold a word cut, or are white space.
AWKWARD = ["a<s", "><", "<s>a", "<s> ", "</s><s>", "b[", "a b", "ab", " a", "  ", "\n\n", "▁▁", "a▁", "<S>"]
WORDS = [
    "a",
    "b",
    "ab",
    "the",
    "The",
    "'s",
    "1",
    "2345",
    "é",
    "e\u0301",
    "\u0301",
    "西安",
    "の",
    "да",
    "🙂",
    "_",
    "\u0958",
]
MARKS = [" ", " ", " ", " ", "  ", "\n", "\r\n", "\t", "\u00a0", "\u2000", "▁", ".", "/", "<", ">", "[", "]", "<|"]
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
GPT_OSS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
DEEPSEEK = [
    r"\p{N}{1,3}",
    "[一-龥\u3040-ゟ゠-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"""
    r"|\s*[\r\n]+|\s+(?!\S)|\s+",
]


def random_text(rng, extra=(), length=40):
    return "".join(rng.choice(rng.choice([WORDS, WORDS, MARKS, MARKS, [*TAGS, *extra]])) for _ in range(length))


@cache
def trained(kind):
    """A vocabulary and its merges. Most kinds have merges that span spaces, so that a wrong cut gives other ids."""
    backend = tokenizers.Tokenizer(models.BPE())
    alphabet = []
    if kind == "bytes":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(split=kind == "words")
    rng = random.Random(0)
    texts = [random_text(rng).replace("🙂", "") for _ in range(500)]
    trainer = trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(texts, trainer)
    model = json.loads(backend.to_str())["model"]
    fallback = [] if kind == "bytes" else [f"<0x{byte:02X}>" for byte in range(256)]
    pieces = dict.fromkeys(["<unk>", *fallback, *model["vocab"]])
    return {piece: token for token, piece in enumerate(pieces)}, list(map(tuple, model["merges"]))


def split(pattern, behavior="isolated", invert=False):
    return pre_tokenizers.Split(Regex(pattern), behavior, invert)


def byte_level(*splits, prefix=False):
    return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=prefix, use_regex=False)])


def fast(kind, pre_tokenizer=None, normalizer=None, **options):
    backend = tokenizers.Tokenizer(models.BPE(*trained(kind), byte_fallback=kind != "bytes", **options))
    backend.pre_tokenizer = pre_tokenizer
    backend.normalizer = normalizer
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def of_class(name, kind, **options):
    vocab, merges = trained(kind)
    return getattr(transformers, name)(vocab=dict(vocab), merges=list(merges), **options)


def unigram():
    pieces = [(piece, -1.0 - token % 7) for piece, token in trained("sentences")[0].items()]
    return transformers.T5Tokenizer(vocab=[("<pad>", 0.0), ("</s>", 0.0), *pieces], extra_ids=2)


MARK_SPACES = normalizers.Replace(" ", "▁")
DIGITS_THEN_BYTES = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])
# Each makes a tokenizer, and says whether that can be cut between words.
PIPELINES = {
    "GPT-2": (lambda: of_class("GPT2Tokenizer", "bytes"), True),
    "GPT-2 with a prefix space": (lambda: of_class("GPT2Tokenizer", "bytes", add_prefix_space=True), True),
    "Qwen2": (lambda: of_class("Qwen2Tokenizer", "bytes"), True),
    "Qwen3.5": (lambda: of_class("Qwen3_5Tokenizer", "bytes"), True),
    "SmolLM2": (lambda: fast("bytes", DIGITS_THEN_BYTES), True),
    "Llama 3": (lambda: fast("bytes", byte_level(split(LLAMA3)), ignore_merges=True), True),
    "Granite 4": (lambda: fast("bytes", byte_level(split(LLAMA3, "removed", invert=True))), True),
    "gpt-oss": (lambda: fast("bytes", byte_level(split(GPT_OSS), prefix=True)), True),
    "DeepSeek": (lambda: fast("bytes", byte_level(*map(split, DEEPSEEK)), normalizers.Sequence([])), True),
    "Llama 2": (lambda: of_class("LlamaTokenizer", "words", add_bos_token=True), True),
    "Gemma": (lambda: of_class("GemmaTokenizer", "words"), True),
    "Metaspace, always": (lambda: fast("words", pre_tokenizers.Metaspace("▁", "always", split=False)), True),
    "Metaspace, split": (lambda: fast("sentences", pre_tokenizers.Metaspace("▁", "first")), True),
    "Phi-3": (lambda: fast("words", None, normalizers.Sequence([normalizers.Prepend("▁"), MARK_SPACES])), False),
    "T5": (unigram, False),
    "merges across spaces": (lambda: of_class("LlamaTokenizer", "sentences"), False),
    "whole words first": (lambda: fast("words", None, MARK_SPACES, ignore_merges=True), False),
    "no split": (lambda: fast("bytes", byte_level()), False),
    "only digits split": (lambda: fast("bytes", byte_level(split(r"\p{N}"))), False),
    "spaces end words": (lambda: fast("bytes", byte_level(split(r"\p{L}+ ?|\s+"))), False),
    "contiguous matches": (lambda: fast("bytes", byte_level(split(LLAMA3, "contiguous"))), False),
    "stripped": (lambda: fast("bytes", byte_level(split(LLAMA3)), normalizers.Strip()), False),
    "lower case": (lambda: fast("bytes", byte_level(split(GPT2)), normalizers.Lowercase()), False),
}


def with_tags(pretrained):
    pretrained.add_tokens([AddedToken(tag, normalized=False, special=True) for tag in TAGS], special_tokens=True)
    return pretrained


def with_random_tokens(pretrained, rng):
    """Add tags and awkward tokens with random options, and a post-processor."""
    for content in [*TAGS, *rng.sample(AWKWARD, rng.choice([0, 1, 3]))]:
        options = {name: rng.random() < 0.25 for name in ("lstrip", "rstrip", "normalized", "special")}
        if content.isspace():  # the library panics if such a token strips its neighbour, or is normalized to nothing
            options |= {"lstrip": False, "rstrip": False, "normalized": False}
        token = AddedToken(content, single_word=rng.random() < 0.02, **options)
        pretrained.backend_tokenizer.add_tokens([token])
    ends = [(tag, pretrained.convert_tokens_to_ids(tag)) for tag in ("<s>", "</s>")]
    template = rng.choice(["$A", "<s> $A", "<s> $A </s>", "<s> $A </s> $A"])
    pretrained.backend_tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=ends)
    pretrained.split_special_tokens = rng.random() < 0.2
    pretrained.backend_tokenizer.encode_special_tokens = pretrained.split_special_tokens
    return pretrained


def assert_exact(pretrained, rng, monkeypatch, num_texts, extra=AWKWARD):
    """Tokenize texts that grow and are edited, cut as often as can be or less often. Returns the tokenizer."""
    tokenizer = Tokenizer(pretrained, max_model_len=4096)
    monkeypatch.setattr("dist_engine.engine.tokenizer.SEGMENT_CHARACTERS", 0)
    text = ""
    for _ in range(num_texts):
        monkeypatch.setattr(segment_cache, "SEGMENT_CHARACTERS", rng.choice([1, 1, 9]))
        text = text[: rng.randrange(200)] + random_text(rng, extra)
        add_special_tokens = rng.random() < 0.5
        wanted = pretrained.encode(text, add_special_tokens=add_special_tokens)
        assert list(tokenizer.encode_prompt(text, add_special_tokens, b"")) == wanted, text
    return tokenizer


def cutter_of(pretrained):
    backend = pretrained.backend_tokenizer
    return SegmentCutter(backend, pretrained.convert_ids_to_tokens(range(backend.get_vocab_size())))


@pytest.mark.parametrize("name", PIPELINES)
def test_segments_give_the_ids_of_a_whole_pass(name, monkeypatch):
    make, cuts_words = PIPELINES[name]
    pretrained = with_tags(make())
    assert assert_exact(pretrained, random.Random(name), monkeypatch, num_texts=100).segment_cache
    cutter = cutter_of(pretrained)
    assert cutter.tags >= set(TAGS)
    assert cutter.cuts_words == cuts_words


@pytest.mark.parametrize("name", PIPELINES)
def test_they_do_so_whatever_the_added_tokens_and_their_options(name, monkeypatch):
    make, _ = PIPELINES[name]
    rng = random.Random(name)
    num_cached = 0
    for _ in range(12):
        tokenizer = assert_exact(with_random_tokens(make(), rng), rng, monkeypatch, num_texts=15)
        num_cached += tokenizer.segment_cache is not None
    assert num_cached >= 3


def tekken(folder):
    from transformers.integrations.mistral import convert_tekken_tokenizer

    saved = json.loads((files("mistral_common") / "data/tekken_240911.json").read_text())
    saved["vocab"] = saved["vocab"][:3000]
    saved["config"] |= {"num_vocab_tokens": 3000, "default_vocab_size": 4000}
    (folder / "tekken.json").write_text(json.dumps(saved))
    pretrained = convert_tekken_tokenizer(str(folder / "tekken.json"), "{{ messages }}")
    pretrained.add_bos_token = True
    return pretrained


def kimi(folder):
    pieces = [bytes([byte]) for byte in range(256)] + [b"a ", b" a", b"ab", b"b ", b"  ", b"e ", b"1 ", b"th", b"the"]
    lines = [f"{b64encode(piece).decode()} {rank}\n" for rank, piece in enumerate(pieces)]
    (folder / "tiktoken.model").write_text("".join(lines))
    config = {
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {len(pieces) + index: {"content": tag} for index, tag in enumerate(TAGS)},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "config.json").write_text("{}")
    return load_kimi_tokenizer(ModelFiles(str(folder)))


@pytest.mark.parametrize("load", [tekken, kimi])
def test_converted_vocabularies_are_cut_exactly(load, tmp_path, monkeypatch):
    pretrained = load(tmp_path)
    assert assert_exact(pretrained, random.Random(0), monkeypatch, num_texts=200).segment_cache
    cutter = cutter_of(pretrained)
    assert cutter.cuts_words
    assert "[INST]" in cutter.tags


def mistral_sentencepiece(folder):
    pytest.importorskip("sentencepiece")
    model = files("mistral_common") / "data/mistral_instruct_tokenizer_241114.model.v7"
    (folder / "tokenizer.model").write_bytes(model.read_bytes())
    return transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True)


def mistral_tekken(folder):
    from transformers.integrations.mistral import convert_tekken_tokenizer

    return convert_tekken_tokenizer(str(files("mistral_common") / "data/tekken_240911.json"), "{{ messages }}")


# Byte-level BPE, SentencePiece's BPE, Unigram and WordPiece.
PUBLISHED = [
    SMOLLM,
    "openai-community/gpt2",
    "FacebookAI/roberta-base",
    mistral_tekken,
    mistral_sentencepiece,
    "google-t5/t5-small",
    "google-bert/bert-base-uncased",
]


@pytest.mark.slow
@pytest.mark.parametrize("source", PUBLISHED)
def test_published_tokenizers_are_cut_exactly(source, tmp_path, monkeypatch):
    pretrained = source(tmp_path) if callable(source) else transformers.AutoTokenizer.from_pretrained(source)
    rng = random.Random(0)
    added = sorted(pretrained.get_added_vocab())
    tokenizer = assert_exact(pretrained, rng, monkeypatch, num_texts=500, extra=added[:20])
    assert tokenizer.segment_cache

    text = ""
    for paragraph in inspect.getsource(argparse).split("\n\n"):
        text += paragraph + rng.choice(["\n\n", " ", *added[:3]])
    for length in (1, 4096):
        monkeypatch.setattr(segment_cache, "SEGMENT_CHARACTERS", length)
        for turn in (text[:50_000], text):
            assert list(tokenizer.encode_prompt(turn, True, b"")) == pretrained.encode(turn)


class Reverser:
    def normalize(self, text):
        text.replace(text.normalized, text.normalized[::-1])


def test_a_tokenizer_that_is_random_or_has_python_code_is_not_cached():
    assert Tokenizer(with_tags(fast("bytes", DIGITS_THEN_BYTES, dropout=1e-9)), 4096).segment_cache is None
    pretrained = with_tags(fast("bytes", DIGITS_THEN_BYTES))
    pretrained.backend_tokenizer.normalizer = normalizers.Normalizer.custom(Reverser())
    assert Tokenizer(pretrained, 4096).segment_cache is None


@pytest.fixture
def tokenizer():
    return Tokenizer(with_tags(of_class("Qwen2Tokenizer", "bytes")), 4096)


@pytest.fixture
def tokenized_characters(monkeypatch):
    """A function that returns how many characters this process has tokenized in segments since its last call."""
    lengths = []
    tokenize = SegmentCache._tokenize

    def counting(cache, segments):
        lengths.extend(map(len, segments))
        return tokenize(cache, segments)

    def take():
        total = sum(lengths)
        lengths.clear()
        return total

    monkeypatch.setattr(SegmentCache, "_tokenize", counting)
    return take


LONG = random_text(random.Random(0), length=30_000)


def test_a_turn_tokenizes_its_new_text_and_one_segment_but_only_under_its_own_salt(tokenizer, tokenized_characters):
    tokenizer.encode_prompt(LONG, False, b"ours")
    assert tokenized_characters() == len(LONG)
    tokenizer.encode_prompt(LONG + " and more", False, b"ours")
    assert tokenized_characters() < 4200
    tokenizer.encode_prompt(LONG, False, b"theirs")
    assert tokenized_characters() == len(LONG)


def test_llm_chat_tokenizes_only_the_end_of_a_longer_conversation(tiny, tokenized_characters, monkeypatch):
    monkeypatch.setattr("dist_engine.engine.tokenizer.SEGMENT_CHARACTERS", 16)
    monkeypatch.setattr(segment_cache, "SEGMENT_CHARACTERS", 16)
    messages = [{"role": role, "content": f"Say {role} again"} for role in ("user", "assistant") * 3]
    with start(tiny()) as llm:
        llm.chat(messages[:3], SamplingParams(max_tokens=1), use_tqdm=False)
        tokenized_characters()
        (result,) = llm.chat(messages[:5], SamplingParams(max_tokens=1), use_tqdm=False)
        wanted = llm.get_tokenizer().apply_chat_template(messages[:5], add_generation_prompt=True)["input_ids"]
    assert result.prompt_token_ids == wanted
    assert 0 < tokenized_characters() < 0.7 * len(result.prompt)


def test_a_program_that_turns_on_the_bos_token_gets_it():
    tokenizer = Tokenizer(of_class("LlamaTokenizer", "words", add_bos_token=False), 4096)
    tokenizer.pretrained.add_bos_token = True
    assert tokenizer.encode_prompt(LONG, True, b"")[0] == tokenizer.pretrained.bos_token_id


def test_a_pickled_tokenizer_is_as_exact(tokenizer):
    ids = pickle.loads(pickle.dumps(tokenizer)).encode_prompt(LONG, False, b"")
    assert ids == array("i", tokenizer.pretrained.encode(LONG, add_special_tokens=False))


@pytest.mark.parametrize(
    "change", [lambda it: it.add_tokens(["the a"]), lambda it: it(["a", "a b"], padding=True)], ids=["added", "padded"]
)
def test_a_program_that_changes_the_tokenizer_gets_no_stale_or_padded_ids(tokenizer, change):
    tokenizer.encode_prompt(LONG[:20_000], False, b"")
    change(tokenizer.pretrained)
    ids = tokenizer.encode_prompt(LONG, False, b"")
    assert list(ids) == tokenizer.pretrained.encode(LONG, add_special_tokens=False)
