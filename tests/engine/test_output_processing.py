import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer
from tokenizers import AddedToken, decoders, models, normalizers
from tokenizers import Tokenizer as Backend
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from dist_engine import SamplingParams
from dist_engine.engine.output_processor import OutputProcessor
from dist_engine.engine.outputs import join
from dist_engine.engine.params import StructuredOutputsParams
from dist_engine.engine.stops import StopStrings
from dist_engine.engine.tokenizer import Detokenizer, Tokenizer
from dist_engine.protocol import Output, TokenLogprobs
from dist_engine.sampling_params import RepetitionDetectionParams
from dist_engine.structured.lark import write_grammar
from dist_engine.structured.vocabulary import grammar_tokenizer, vocabulary_of
from tests.support.checkpoints import SMOLLM

# Built as Llama 2's and Mistral's are: a text starts with a space, and what has no token is spelled in bytes.
PIECES = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "ab", "▁a", "▁world", "bab"]
ID = {piece: token for token, piece in enumerate(PIECES)}


def sentencepiece():
    backend = Backend(models.BPE(ID, [("a", "b"), ("▁", "a")], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.add_tokens([AddedToken(text, normalized=False) for text in ("<think>", "[plain]")])
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>"), 100)


SENTENCEPIECE = sentencepiece()


@pytest.fixture(scope="module", params=["sentencepiece", "byte-level"])
def tokenizer(request):
    return SENTENCEPIECE if request.param == "sentencepiece" else Tokenizer(AutoTokenizer.from_pretrained(SMOLLM), 100)


def detokenize(tokenizer, tokens, new_text, skip=True):
    detokenizer = Detokenizer(tokenizer, skip, new_text)
    return "".join(map(detokenizer.step, tokens)) + detokenizer.flush()


@given(st.lists(st.text("ab 西😀é\n", max_size=4) | st.sampled_from(["</s>", "<|im_end|>", "<think>"])), st.booleans())
def test_a_new_text_decodes_as_in_transformers(tokenizer, parts, skip):
    tokens = tokenizer.encode("".join(parts))
    assert detokenize(tokenizer, tokens, True, skip) == tokenizer.pretrained.decode(tokens, skip_special_tokens=skip)


def test_a_first_word_keeps_its_space_unless_it_starts_a_new_text():
    words = [ID["</s>"], ID["▁world"], ID["▁world"]]
    assert detokenize(SENTENCEPIECE, words, new_text=False) == " world world"
    assert detokenize(SENTENCEPIECE, words, new_text=True) == "world world"


def test_broken_bytes_come_out_at_once_and_are_not_decoded_again():
    detokenizer = Detokenizer(SENTENCEPIECE, True, False)
    assert [detokenizer.step(ID["<0xFF>"]) for _ in range(3)] == ["\ufffd"] * 3


def test_grammars_see_the_vocabulary_as_llguidance_reads_it(tokenizer):
    end = tokenizer.eos_token_id
    theirs = LLTokenizer(tokenizer.pretrained.backend_tokenizer.to_str(), eos_token=end)
    ours = grammar_tokenizer(vocabulary_of(tokenizer, end, theirs.vocab_size))
    for token in range(theirs.vocab_size):
        assert ours.is_special_token(token) == theirs.is_special_token(token)
        assert ours.decode_bytes([token]) == theirs.decode_bytes([token])
    for wish in ({"json_object": True}, {"regex": "(?s:.*)"}, {"choice": ["a world", "西安"]}):
        grammar, rng = write_grammar(StructuredOutputsParams(**wish)), random.Random(0)
        one, other = LLMatcher(ours, grammar), LLMatcher(theirs, grammar)
        for _ in range(10):
            mask = one.compute_logit_bias()
            assert mask == other.compute_logit_bias()
            token = rng.choice([token for token, allowed in enumerate(mask) if allowed])
            assert one.consume_token(token) and other.consume_token(token)


@given(
    st.lists(st.text("ab", max_size=4), min_size=1, max_size=8),
    st.lists(st.text("ab", min_size=1, max_size=5), min_size=1, max_size=3),
)
def test_stop_strings_cut_where_the_first_ends_and_hold_back_no_more_than_they_must(pieces, stops):
    whole, finder, seen, fed = "".join(pieces), StopStrings(stops, include=True), "", ""
    for piece in pieces:
        if finder.found is None:
            seen, fed = seen + finder.feed(piece, False), fed + piece
        if finder.found is None:
            assert len(seen) == min(n for n in range(len(fed) + 1) if any(x.startswith(fed[n:]) for x in stops))
    seen += finder.feed("", True) if finder.found is None else ""
    assert seen == next((whole[:n] for n in range(len(whole) + 1) if whole[:n].endswith(tuple(stops))), whole)


def test_stop_strings_are_compared_a_few_times_for_each_new_character():
    class Counted(str):
        calls = 0

        def startswith(self, prefix):
            Counted.calls += 1
            return super().startswith(prefix)

    finder = StopStrings([Counted("a" * (300 + n) + "b" + "a" * 600) for n in range(64)], include=False)
    assert len("".join(finder.feed("a", n == 1199) for n in range(1200))) == 1200
    assert 0 < Counted.calls <= 2 * 1200


TOKENS = st.sampled_from([ID[x] for x in ("a", "b", "ab", "▁a", "bab", "<0xC3>", "<0xA9>", "</s>")])
SETTINGS = st.builds(
    SamplingParams,
    stop=st.lists(st.text("abé ", min_size=1, max_size=4), max_size=2),
    stop_token_ids=st.lists(TOKENS, max_size=1),
    min_tokens=st.integers(0, 4),
    max_tokens=st.integers(4, 16),
    include_stop_str_in_output=st.booleans(),
    repetition_detection=st.none()
    | st.builds(RepetitionDetectionParams, st.integers(2, 3), st.integers(0, 2), st.integers(2, 3)),
)


def as_the_replica_ends(tokens, params):
    stops = {ID["</s>"], *params.stop_token_ids}
    tokens = [token for token in tokens if token not in stops][: params.min_tokens] + tokens + [ID["</s>"]]
    count = min(next(n for n, token in enumerate(tokens, 1) if token in stops), params.max_tokens)
    return tokens[:count], "stop" if tokens[count - 1] in stops else "length"


def run(params, tokens, ending, sizes):
    choice, deltas, start = OutputProcessor(0, params, Detokenizer(SENTENCEPIECE, True, False)), [], 0
    scores = [TokenLogprobs(-place, 1, [], []) for place in range(len(tokens))]
    for size in sizes:
        part, start = slice(start, start + size), start + size
        deltas.append(choice.advance(Output(0, tokens[part], ending if start >= len(tokens) else None, scores[part])))
        if deltas[-1].finish_reason:
            return join(deltas)


@settings(max_examples=500)
@given(st.lists(TOKENS, max_size=16), SETTINGS, st.lists(st.integers(1, 6), min_size=16, max_size=16))
def test_several_tokens_in_a_step_give_what_they_give_one_at_a_time(sampled, params, sizes):
    tokens, ending = as_the_replica_ends(sampled, params)
    result = run(params, tokens, ending, sizes)
    assert result == run(params, tokens, ending, [1] * len(tokens))
    count = len(result.token_ids)
    assert (result.token_ids, [-entry.logprob for entry in result.logprobs]) == (tokens[:count], list(range(count)))
    assert count >= min(params.min_tokens, len(tokens))


def test_tokens_after_a_stop_string_are_dropped_even_if_the_last_ends_the_request():
    tokens = [ID[piece] for piece in ("a", "bab", "▁world", "</s>")]
    result = run(SamplingParams(stop="ba"), tokens, "stop", [4])
    assert (result.text, result.token_ids, len(result.logprobs), result.stop_reason) == ("a", tokens[:2], 2, "ba")


@given(st.lists(st.sampled_from([ID["a"], ID["b"]]), min_size=1, max_size=16), st.integers(0, 3), st.integers(2, 3))
def test_repetition_ends_a_choice_when_its_last_tokens_repeat(tokens, shortest, times):
    def repeats(ids):
        return any(ids[-size * times :] == ids[-size:] * times for size in range(max(shortest, 1), 4))

    params = SamplingParams(repetition_detection=RepetitionDetectionParams(3, shortest, times))
    count = next((n for n in range(1, len(tokens)) if repeats(tokens[:n])), None)
    result = run(params, tokens, "length", [16])
    assert (result.token_ids, result.finish_reason) == (tokens[:count], "repetition" if count else "length")
