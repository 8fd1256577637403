"""Prompts with images equal transformers, for each family and layout."""

import itertools
import os

import pytest

from tests.support.engines import start
from tests.support.images import ask, assert_equal_with_images, picture
from tests.support.stores import cached

# Each has a family, and changes to its text model.
MODELS = {
    "qwen3_5": ("qwen3_5", {}),
    "qwen3_vl": ("qwen3_vl", {}),
    "gemma3": ("gemma3", {}),
    "gemma4, large": ("gemma4", {"use_bidirectional_attention": "vision"}),
    "gemma4, small": ("gemma4", {"like": "gemma4_text"}),
    "mistral3": ("mistral3", {}),
    "kimi_k25": ("kimi_k25", {}),
    "idefics3": ("idefics3", {}),
    "glm5_next": ("glm5_next", {}),
    "qwen4_exp": ("qwen4_exp", {}),
}
LAYOUTS = [{"tp": 3}, {"pp": 2}, {"tp": 2, "dcp": 2, "block_size": 4}, {}]
# Each engine starts a process for its images, which takes seconds.
CASES = [
    pytest.param(name, layout, marks=() if name in ("qwen3_vl", "gemma3") else pytest.mark.slow)
    for name, layout in zip(MODELS, itertools.cycle(LAYOUTS))
]
if os.environ.get("FULL_SWEEP"):
    CASES = list(itertools.product(MODELS, [*LAYOUTS, {"dp": 2}, {"tp": 4, "dcp": 2, "pp": 2}]))


def prompts_for(model):
    """With no image, one, and several, of which one comes twice and one ends the prompt."""
    wide, tall, other = picture(50, 20), picture(17, 43, seed=1), picture(50, 20, seed=2)
    return [
        ("There is no image in this prompt.", []),
        (f"What is in {model.mark}, and what is not in it? Answer in a few words.", [wide]),
        (f"{model.mark}{model.mark} or{model.mark} and {model.kind.placeholder}", [tall, wide, other, tall]),
    ]


@pytest.mark.parametrize(("name", "layout"), CASES, ids=str)
def test_images_equal_transformers_in_chunks_and_from_the_cache(vision, name, layout):
    family, changes = MODELS[name]
    model = vision(family, **changes)
    prompts = prompts_for(model)
    with start(model, max_num_batched_tokens=13, max_num_seqs=3, **layout) as llm:
        cold = ask(llm, prompts)
        again = ask(llm, prompts)
        assert_equal_with_images(llm, model, prompts * 2, cold + again)
        hits = cached(again)[1:] if "dp" in layout else cached(again)  # the shortest can go to the other replica
        is_hybrid = family in ("qwen3_5", "glm5_next", "qwen4_exp")  # whose states are not kept for such short prompts
        assert is_hybrid or min(hits) > 0
        assert "dp" in layout or llm.status()["replicas"][0]["encoded_images"] in (3, 4)
