"""Grammars, `allowed_token_ids`, `min_tokens` and thinking budgets, together and under each way of sampling."""

import re

import pytest

from dist_engine import SamplingParams, StructuredOutputsParams
from tests.support.checkpoints import reference_logprobs
from tests.support.drafters import always_drafting, save_pair
from tests.support.engines import start

LAYOUTS = {
    "plain": (None, {}),
    "tp and a draft head": ("eagle3", {"tp": 2}),
    "pp and prompt lookup": ("ngram", {"pp": 2}),
}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return save_pair(tmp_path_factory.mktemp("pair"), "eagle3", "llama", "perfect")


@pytest.fixture(scope="module", params=LAYOUTS)
def llm(pair, request):
    method, settings = LAYOUTS[request.param]
    if method:
        config = {"method": "ngram", "prompt_lookup_min": 1} if method == "ngram" else pair.speculative_config
        settings = settings | {"speculative_config": config | always_drafting(3)}
    with start(pair.target, **settings) as running:
        yield running


def finish(llm, prompt="a", **params):
    return llm.generate(prompt, SamplingParams(**params), use_tqdm=False)[0].outputs[0]


def ids_of(llm, text):
    return llm.get_tokenizer().encode(text, add_special_tokens=False)


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"top_k": 5, "top_p": 0.9, "seed": 0}], ids=str)
def test_a_finished_grammar_ends_before_min_tokens(llm, sampling):
    yes = StructuredOutputsParams(choice=["yes"])
    choice = finish(llm, structured_outputs=yes, min_tokens=4, max_tokens=4, **sampling)
    assert (choice.text, choice.finish_reason) == ("yes", "stop")


def test_min_tokens_holds_while_the_grammar_can_go_on(llm):
    eager_to_end = {"logit_bias": {llm.get_tokenizer().eos_token_id: 100}, "max_tokens": 30}
    letters = StructuredOutputsParams(regex="a{1,12}")
    assert finish(llm, structured_outputs=letters, min_tokens=9, **eager_to_end).text == "a" * 9
    assert finish(llm, structured_outputs=letters, min_tokens=20, **eager_to_end).text == "a" * 12


@pytest.mark.parametrize(("allowed", "written"), [("x", ""), ("a", "a" * 8)])
def test_a_request_with_no_legal_token_fails_alone_and_says_so(llm, allowed, written):
    grammar = StructuredOutputsParams(regex="a{8}b")
    params = [SamplingParams(structured_outputs=grammar, allowed_token_ids=ids) for ids in (ids_of(llm, allowed), None)]
    failed, neighbour = [result.outputs[0] for result in llm.generate(["a", "a"], params, use_tqdm=False)]
    assert (failed.text, failed.finish_reason) == (written, "error")
    assert "No token is legal" in failed.stop_reason and "allowed_token_ids" in failed.stop_reason
    assert neighbour.text == "a" * 8 + "b"


def test_min_tokens_with_nothing_but_stop_tokens_is_refused(llm, pair):
    with pytest.raises(ValueError, match="leaves none to sample"):
        finish(llm, min_tokens=1, stop_token_ids=list(range(pair.target.model.config.vocab_size)))


def greedy(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(reference_logprobs(model, tokens)[-1].argmax()))
    return tokens[len(prompt) :]


@pytest.mark.parametrize("budget", [0, 1, 10])
def test_reasoning_is_closed_at_its_budget_and_the_model_goes_on(llm, pair, budget):
    prompt, closing = ids_of(llm, "Why?<think>\n"), ids_of(llm, "</think>")
    wanted = greedy(pair.target.model, prompt, budget) + closing
    wanted += greedy(pair.target.model, prompt + wanted, 8)
    settings = {"temperature": 0, "ignore_eos": True, "max_tokens": len(wanted)}
    assert finish(llm, prompt, thinking_token_budget=budget, **settings).token_ids == wanted


def test_a_budget_leaves_a_reply_without_reasoning_alone(llm, pair):
    prompt = ids_of(llm, "<think></think>")
    choice = finish(llm, prompt, thinking_token_budget=2, temperature=0, ignore_eos=True, max_tokens=12)
    assert choice.token_ids == greedy(pair.target.model, prompt, 12)


def test_a_budget_counts_from_the_replys_own_tag_under_a_grammar(llm):
    grammar = StructuredOutputsParams(regex="<think>a*</think>b{3}")
    loves_a = {"logit_bias": dict.fromkeys(ids_of(llm, "a"), 100), "max_tokens": 60}
    choice = finish(llm, structured_outputs=grammar, thinking_token_budget=9, **loves_a)
    assert choice.text == "<think>" + "a" * 9 + "</think>bbb"


def test_reasoning_that_closes_by_itself_is_not_closed_again(llm):
    grammar = StructuredOutputsParams(regex="<think>a</think>[a-z<]{30}")
    loves_b = {"logit_bias": dict.fromkeys(ids_of(llm, "b"), 100), "max_tokens": 60}
    for budget in (4, 12):  # which runs out within the closing tag, or would after it
        choice = finish(llm, structured_outputs=grammar, thinking_token_budget=budget, **loves_b)
        assert re.fullmatch("<think>a</think>b{30}", choice.text)


def test_a_budget_that_cannot_be_kept_is_refused(llm):
    with pytest.raises(ValueError, match="needs allowed_token_ids to hold"):
        finish(llm, thinking_token_budget=2, allowed_token_ids=[5])
    with pytest.raises(ValueError, match="thinking_token_budget must be"):
        finish(llm, thinking_token_budget=-2)
