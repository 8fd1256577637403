import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from dist_engine.kernels.registry import (
    find_thresholds,
    sample_tokens,
)
from dist_engine.kernels.sampling import noise_keys
from dist_engine.protocol import NOT_FINITE
from tests.support.devices import DEVICE, DTYPES, randn

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# temperature, top-k, top-p, min-p
FILTERS = [(1, 0, 1, 0), (0.7, 20, 1, 0), (1, 0, 0.9, 0), (2, 0, 1, 0.1), (0.6, 50, 0.8, 0.02), (1, 1, 1e-30, 1)]


def columns(rows):
    kinds = (torch.float32, torch.int32, torch.float32, torch.float32)
    return [torch.tensor(x, dtype=kind, device=DEVICE) for x, kind in zip(zip(*rows, strict=True), kinds, strict=True)]


def keys(seeds, positions):
    return torch.from_numpy(noise_keys(np.array(seeds, dtype=np.uint64), np.array(positions))).to(DEVICE)


@pytest.mark.parametrize("side", ["on_gpu", "reference"])
def test_filters_keep_the_tokens_that_transformers_keeps(side):
    logits = randn(len(FILTERS), 9001) * 3
    logits[:, 5:50] = -torch.inf
    thresholds = getattr(find_thresholds, side)(logits, *columns(FILTERS))
    for row, threshold, (temperature, top_k, top_p, min_p) in zip(logits, thresholds, FILTERS, strict=True):
        scores = row[None].double()
        for warper in (
            TemperatureLogitsWarper(float(temperature)),
            MinPLogitsWarper(float(min_p)),
            TopKLogitsWarper(top_k or 9001),
            TopPLogitsWarper(top_p),
        ):
            scores = warper(None, scores)
        assert ((row >= threshold) & row.isfinite()).equal(scores[0].isfinite())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_samples_equal_their_reference(dtype):
    rows = [*FILTERS, (0, 0, 1, 0), (1e12, 0, 1, 0), (1e-5, 5, 0.5, 0)] * 2
    logits, (temperatures, *filters) = (randn(len(rows), 5008, dtype=dtype) * 3)[:, :5001], columns(rows)
    noise = keys([2**64 - 1 - n for n in range(len(rows))], range(len(rows)))
    thresholds = find_thresholds.reference(logits, temperatures, *filters)
    assert find_thresholds.on_gpu(logits, temperatures, *filters).equal(thresholds)
    for limit in (None, thresholds):
        ours, theirs = (
            sample(logits, temperatures, noise, limit) for sample in (sample_tokens.on_gpu, sample_tokens.reference)
        )
        assert ours.equal(theirs)


@pytest.mark.parametrize("varying", ["seed", "position"])
def test_samples_follow_the_softmax(varying):
    samples, logits = 40000, torch.linspace(-4, 2, 16, device=DEVICE)
    noise = keys(range(samples), [3] * samples) if varying == "seed" else keys([7] * samples, range(samples))
    tokens = sample_tokens(logits.repeat(samples, 1), torch.full((samples,), 1.5, device=DEVICE), noise)
    expected = (logits / 1.5).softmax(dim=0) * samples
    chi_square = ((tokens.bincount(minlength=16) - expected) ** 2 / expected).sum()
    assert chi_square < 37.7  # the 99.9th percentile, at 15 degrees of freedom


@pytest.mark.parametrize("side", ["on_gpu", "reference"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_only_a_row_with_a_logit_that_is_not_finite_is_reported(side, bad):
    logits, (temperatures, *filters) = randn(4, 3000), columns([(0, 0, 1, 0), (1, 9, 0.9, 0.1)] * 2)
    logits[0, 2999], logits[1], logits[2:, 7] = bad, bad, 50
    thresholds = getattr(find_thresholds, side)(logits, temperatures, *filters)
    tokens = getattr(sample_tokens, side)(logits, temperatures, keys(range(4), range(4)), thresholds)
    assert tokens.tolist() == [NOT_FINITE, NOT_FINITE, 7, 7]
