"""Pipeline stages. tests/models/test_families.py compares every family with transformers under them."""

import pytest
import torch

from dist_engine import SamplingParams, StructuredOutputsParams
from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from dist_engine.errors import Refusal
from dist_engine.models.loader import weight_bytes
from dist_engine.parallel.layout import ParallelRank
from dist_engine.structured import mask_client
from tests.support.engines import assert_equal_to_reference, generate, start, tokens_of


def config_of(model, pp):
    return resolve(Settings(model=str(model.path), pipeline_parallel_size=pp, dtype="float32"), "cpu")


def test_stages_need_not_divide_the_layers_and_each_holds_only_its_own(tiny):
    model = tiny(num_hidden_layers=7)
    config = config_of(model, 3)
    assert [len(stage) for stage in config.stages] == [3, 2, 2]
    held = [weight_bytes(config, ParallelRank.of(config, rank)) for rank in range(3)]
    layer = sum(x.nbytes for x in model.model.model.layers[0].parameters())
    vocabulary = 304 * 48 * torch.float32.itemsize  # padded
    norm, rope = 48 * 4, 512 * 8 * 4
    assert [size - rope for size in held] == [2 * layer + norm + vocabulary, 2 * layer, 3 * layer + vocabulary]


def test_a_large_head_leaves_the_last_stage_fewer_layers(tiny):
    assert [len(stage) for stage in config_of(tiny(num_hidden_layers=8, vocab_size=1500), 2).stages] == [6, 2]


@pytest.mark.parametrize(
    ("family", "pp", "said"),
    [
        ("llama", 3, "more than the 2 stages.*2 layers"),
        ("gemma4_text", 3, "the 2 stages.*share a KV cache.*Use 1 to 2"),
    ],
)
def test_too_many_stages_are_refused(tiny, family, pp, said):
    with pytest.raises(Refusal, match=f"--pipeline-parallel-size {pp} is .*{said}"):
        config_of(tiny(family), pp)


def test_tied_embeddings_over_four_stages(tiny):
    model = tiny(num_hidden_layers=5, tie_word_embeddings=True)
    with start(model, pp=4, max_num_batched_tokens=16) as llm:
        assert_equal_to_reference(model, generate(llm, model.prompts(70, 3, 9, 1, 20, 5), prompt_logprobs=1))


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_sampling_and_grammars_with_late_masks_give_the_tokens_of_one_stage(tiny, monkeypatch, family):
    grammar = StructuredOutputsParams(regex="([a-z]{3}-[0-9]{2} ){4}")
    params = [SamplingParams(seed=n, max_tokens=30, structured_outputs=grammar) for n in range(3)]
    params += [SamplingParams(seed=3, max_tokens=30, presence_penalty=1, min_tokens=30, top_k=9)] * 2
    prompts, wait, calls = ["abc" * 9, "de", "f", "gh" * 20, "i"], mask_client.wait, []
    with start(tiny(family)) as llm:
        wanted = tokens_of(llm.generate(prompts, params, use_tqdm=False))

    def every_third_is_late(*arguments):
        calls.append(1)
        if len(calls) % 3:
            wait(*arguments)

    monkeypatch.setattr(mask_client, "wait", every_third_is_late)
    with start(tiny(family), pp=2, max_num_batched_tokens=16, block_size=4) as llm:
        assert tokens_of(llm.generate(prompts, params, use_tqdm=False)) == wanted
