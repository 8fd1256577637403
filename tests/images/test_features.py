"""Images with 16 bits, an FP8 cache, prompt log-probabilities, several choices and a grammar."""

import pytest

from dist_engine.structured.params import StructuredOutputsParams
from tests.support.engines import start
from tests.support.images import ask, assert_equal_with_images, picture, reference_with_images


def prompt_gaps(model, result, images):
    prompt = result.prompt_token_ids
    wanted = reference_with_images(model, prompt, images, len(prompt))
    tables = zip(prompt[1:], result.prompt_logprobs[1:], wanted, strict=False)
    return [abs(table[token].logprob - float(row[token])) for token, table, row in tables]


@pytest.mark.parametrize("family", ["qwen3_vl", pytest.param("gemma3", marks=pytest.mark.slow)])
def test_prompt_logprobs_choices_and_a_grammar_equal_transformers(vision, family):
    model = vision(family)
    images = [picture(50, 20), picture(17, 43, seed=1)]
    prompts = [(f"Is {model.mark} like {model.mark}?", images)]
    with start(model, max_num_batched_tokens=13, max_num_seqs=3) as llm:
        (result,) = ask(llm, prompts, n=3, temperature=1, seed=0, prompt_logprobs=0)
        assert max(prompt_gaps(model, result, images)) < 1e-3
        for choice in list(result.outputs):
            result.outputs[0] = choice
            assert_equal_with_images(llm, model, prompts, [result])
        choices = StructuredOutputsParams(choice=["yes", "no"])
        (result,) = ask(llm, prompts, ignore_eos=False, structured_outputs=choices)
        assert result.outputs[0].text in ("yes", "no")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_in_bfloat16_with_an_fp8_cache_a_prompt_is_far_nearer_to_its_own_image_than_to_another(vision, family):
    model = vision(family)
    images = [picture(50, 20)]
    with start(model, dtype="bfloat16", kv_cache_dtype="fp8", tp=2) as llm:
        (result,) = ask(llm, [(f"Is {model.mark} a cat?", images)], prompt_logprobs=0)
    assert 3 * sum(prompt_gaps(model, result, images)) < sum(prompt_gaps(model, result, [picture(50, 20, seed=1)]))
