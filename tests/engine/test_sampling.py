"""Sampling on vocabulary shards, and the sampling kernels' proof at start-up."""

from types import SimpleNamespace

import pytest
import torch

from dist_engine.kernels import registry
from dist_engine.layers.embedding import VocabShard
from dist_engine.layers.kernel_table import KernelTable
from dist_engine.parallel.groups import Group
from dist_engine.worker.token_picker import TokenPicker
from tests.support.devices import DEVICE
from tests.support.engines import assert_equal_to_reference, generate, start, start_on_gpu, tokens_of

PLAIN = [{"temperature": 0}, {"temperature": 1.5, "seed": 3}]
NEEDING_MORE = [
    {"temperature": 1.5, "seed": 3, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05},
    {"temperature": 0, "presence_penalty": 1, "frequency_penalty": 0.5},
    {"temperature": 1.5, "seed": 3, "logit_bias": {5: 3, 32: 2}, "min_p": 0.1, "repetition_penalty": 1.3},
]
SAMPLING_KERNELS = ("count_tokens", "find_thresholds", "find_winners", "pick_tokens")


def sampled(llm, settings, **more):
    prompts = [[1, 2, 3], [30, 7, 7, 19], [4]]
    return [
        tokens_of(generate(llm, prompts, **{"max_tokens": 12, "logprobs": None} | more | each)) for each in settings
    ]


def test_shards_sample_as_one_rank_does_and_only_requests_that_need_more_gather_the_logits(tiny, monkeypatch):
    """The ranks have 16, 16, 1 and 0 of the ids."""
    model, gathers, gather = tiny(vocab_size=33), [], VocabShard.gather
    with start(model) as llm:
        plain, others = sampled(llm, PLAIN), sampled(llm, NEEDING_MORE)
    assert {token // 16 for tokens in plain[1] for token in tokens} == {0, 1, 2}
    with start(model, tp=4) as llm:
        monkeypatch.setattr(VocabShard, "gather", lambda *arguments: gathers.append(1) or gather(*arguments))
        assert sampled(llm, PLAIN) == plain and not gathers
        assert sampled(llm, NEEDING_MORE) == others and gathers
        assert_equal_to_reference(model, generate(llm, [[1, 2, 3]], prompt_logprobs=2, **PLAIN[1]))


@pytest.mark.gpu
@pytest.mark.parametrize("tp", [1, 2])
def test_graphs_sample_as_the_cpu_does(tiny, tp, capfd):
    model = tiny(vocab_size=9001)
    with start(model) as llm:
        wanted = sampled(llm, PLAIN + NEEDING_MORE)
    with start_on_gpu(model, tp=tp) as llm:
        assert sampled(llm, PLAIN + NEEDING_MORE) == sampled(llm, PLAIN + NEEDING_MORE, logprobs=2) == wanted
    assert "The sampling kernels" not in capfd.readouterr().err


def proven(monkeypatch, vocab_size=9001, **faults):
    for name in SAMPLING_KERNELS:
        monkeypatch.setattr(registry, name, faults.get(name, lambda kernel: kernel)(getattr(registry, name).on_gpu))
    picker = TokenPicker(SimpleNamespace(vocab_size=vocab_size), Group(), torch.zeros(1, device=DEVICE), KernelTable())
    picker.prove(torch.float16)
    return picker.fits_graphs


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("vocab_size", [5, 9001, pytest.param(262144, marks=pytest.mark.gpu)])
def test_the_kernels_pass_their_proof(monkeypatch, caplog, vocab_size):
    assert proven(monkeypatch, vocab_size) and not caplog.text


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "fault",
    [
        {"find_thresholds": lambda kernel: lambda *arguments: kernel(*arguments) - 1},
        {"count_tokens": lambda kernel: lambda table, histories, size: kernel(table, histories * 0, size)},
        {"find_winners": lambda kernel: None},
    ],
    ids=["low thresholds", "no penalties", "an error"],
)
def test_faulty_kernels_are_logged_and_replaced_by_their_references(monkeypatch, caplog, fault):
    assert not proven(monkeypatch, **fault) and "PyTorch samples" in caplog.text
