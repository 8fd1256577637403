import numpy as np
import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from dist_engine.kernels.registry import count_tokens, find_thresholds, find_winners, pick_tokens
from dist_engine.kernels.sampling import Penalties, noise_keys
from dist_engine.protocol import NOT_FINITE
from tests.support.devices import DEVICE, DTYPES, randn

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
SIDES = pytest.mark.parametrize("side", ["on_gpu", "reference"])

# temperature, top-k, top-p, min-p
FILTERS = [(1, 0, 1, 0), (0.7, 20, 1, 0), (1, 0, 0.9, 0), (2, 0, 1, 0.1), (0.6, 50, 0.8, 0.02), (1, 1, 1e-30, 1)]


def columns(rows):
    kinds = (torch.float32, torch.int32, torch.float32, torch.float32)
    return [torch.tensor(x, dtype=kind, device=DEVICE) for x, kind in zip(zip(*rows, strict=True), kinds, strict=True)]


def keys(seeds, positions):
    return torch.from_numpy(noise_keys(np.array(seeds, dtype=np.uint64), np.array(positions))).to(DEVICE)


def sample(side, logits, temperatures, noise, thresholds=None, penalties=None, cuts=()):
    """From the shards between the `cuts`."""
    winners = [
        getattr(find_winners, side)(logits[:, first:end], temperatures, noise, first, thresholds, penalties)
        for first, end in zip((0, *cuts), (*cuts, None), strict=True)
    ]
    table = torch.full((2 * len(logits),), -7, dtype=torch.int32, device=DEVICE)
    places = torch.arange(1, len(table), 2, dtype=torch.int32, device=DEVICE)
    tokens = getattr(pick_tokens, side)(torch.stack(winners), table, places)
    assert table[1::2].equal(tokens.clamp(min=0)) and (table[::2] == -7).all()
    return tokens


def kept_by_transformers(row, temperature, top_k, top_p, min_p):
    scores = row[None].double()
    for warper in (
        TemperatureLogitsWarper(float(temperature)),
        MinPLogitsWarper(float(min_p)),
        TopKLogitsWarper(top_k or len(row)),
        TopPLogitsWarper(top_p),
    ):
        scores = warper(None, scores)
    return scores[0].isfinite()


@SIDES
@pytest.mark.parametrize("order", ["random", "sorted"])
def test_filters_keep_the_tokens_that_transformers_keeps(side, order):
    """When sorted, the highest logits share a few groups. The last two need more logits than there are groups."""
    rows = [*FILTERS, (1, 500, 1, 0), (3, 0, 0.99, 0)]
    logits = randn(len(rows), 9001) * 3
    logits = logits.sort().values if order == "sorted" else logits
    logits[:, 5:300] = -torch.inf
    thresholds = getattr(find_thresholds, side)(logits, *columns(rows))
    for row, threshold, filters in zip(logits, thresholds, rows, strict=True):
        assert ((row >= threshold) & row.isfinite()).equal(kept_by_transformers(row, *filters))


@SIDES
def test_filters_keep_every_tie_with_the_last_token(side):
    logits = torch.zeros(2, 9001, device=DEVICE)
    logits[:, 77], logits[:, 4000:4100] = 1, -1
    thresholds = getattr(find_thresholds, side)(logits, *columns([(1, 3, 1, 0), (1, 0, 0.5, 0)]))
    assert (logits >= thresholds[:, None]).equal(logits >= 0)


@SIDES
def test_penalties_apply_as_they_would_to_a_copy_of_the_logits(side, monkeypatch):
    """All rows read one history, as the positions of a verification do. Its tokens have the highest logits."""
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda like, *shape, **where: like.new_full(shape, 77, **where))
    history, rows = torch.randint(0, 8501, (5000,), dtype=torch.int32, device=DEVICE), [(0, 0, 1, 0), *FILTERS[:5]]
    history[3:12] = torch.tensor([15, 8500, 7, 7, 15, 16, 31, 0, 9])
    spans = [(3, 6, 9), (3, 6, 10), (3, 3, 11), (3, 6, 12), (3, 3, 3), (3, 4500, 4999)]
    logits, (temperatures, *filters) = randn(len(rows), 8501) * 3, columns(rows)
    logits[:, history[3:12]] = 14 + randn(9) / 4
    repetition, presence = torch.tensor([[1.3, 1.05, 1, 0.8, 2, 1.5], [0.5, 0, 2, -1, 2, 1]], device=DEVICE)
    frequency, wanted = torch.tensor([0, 0, 0.3, -0.2, 1, 0.7], device=DEVICE), logits.clone()
    for row, (start, output, end) in enumerate(spans):
        penalize = RepetitionPenaltyLogitsProcessor(float(repetition[row]))
        wanted[row] = penalize(history[None, start:end].long(), wanted[row, None])
        wanted[row, history[output:end].unique()] -= presence[row]
        wanted[row] -= frequency[row] * history[output:end].bincount(minlength=8501)
    counted = getattr(count_tokens, side)(history, torch.tensor(spans, dtype=torch.int32, device=DEVICE), 8501)
    penalties, noise = Penalties(*counted, repetition, presence, frequency), keys(range(len(rows)), range(len(rows)))
    thresholds = getattr(find_thresholds, side)(logits, temperatures, *filters, penalties)
    for row, threshold, each in list(zip(wanted, thresholds, rows, strict=True))[1:]:
        assert (row >= threshold - 1e-5).equal(kept_by_transformers(row, *each))
    winners = getattr(find_winners, side)(logits, temperatures, noise, 0, thresholds, penalties)
    torch.testing.assert_close(winners, find_winners.reference(wanted, temperatures, noise, 0, thresholds - 1e-5))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_samples_equal_their_reference(dtype):
    rows = [*FILTERS, (0, 0, 1, 0), (1e12, 0, 1, 0), (1e-5, 5, 0.5, 0)]
    logits, (temperatures, *filters) = (randn(len(rows), 5008, dtype=dtype) * 3)[:, :5001], columns(rows)
    noise = keys([2**64 - 1 - n for n in range(len(rows))], range(len(rows)))
    ours, theirs = (getattr(find_thresholds, side)(logits, temperatures, *filters) for side in ("on_gpu", "reference"))
    assert (logits >= ours[:, None]).equal(logits >= theirs[:, None])
    for limit in (None, theirs):
        assert sample("on_gpu", logits, temperatures, noise, limit).equal(
            sample("reference", logits, temperatures, noise, limit)
        )


@SIDES
def test_shards_sample_the_token_of_the_whole_vocabulary_and_ties_go_to_the_lowest(side):
    logits, temperatures = randn(8, 5001), torch.tensor([0, 0, 0, 0, 1, 1, 1, 1.0], device=DEVICE)
    logits[0, [2600, 2700, 4990]], logits[1], logits[2, 5000], logits[3, [3, 4000]] = 9, -9, 9, torch.nan
    noise = keys(range(8), range(8))
    tokens = sample(side, logits, temperatures, noise, cuts=(2512, 4976, 5001))  # the last shard is all padding
    assert tokens[:4].tolist() == [2600, 0, 5000, NOT_FINITE]
    assert tokens.equal(sample("reference", logits, temperatures, noise))


@pytest.mark.parametrize("varying", ["seed", "position"])
def test_samples_follow_the_softmax(varying):
    samples, logits = 40000, torch.linspace(-4, 2, 16, device=DEVICE)
    noise = keys(range(samples), [3] * samples) if varying == "seed" else keys([7] * samples, range(samples))
    tokens = find_winners(logits.repeat(samples, 1), torch.full((samples,), 1.5, device=DEVICE), noise)[:, 1].long()
    expected = (logits / 1.5).softmax(dim=0) * samples
    chi_square = ((tokens.bincount(minlength=16) - expected) ** 2 / expected).sum()
    assert chi_square < 37.7  # the 99.9th percentile, at 15 degrees of freedom


@SIDES
def test_a_row_in_which_every_token_is_masked_samples_none(side):
    logits, (temperatures, *filters) = randn(4, 3000), columns([(0, 0, 1, 0), (1, 9, 0.9, 0.1)] * 2)
    logits[:] = -torch.inf
    logits[2:, 2999] = 0
    thresholds = getattr(find_thresholds, side)(logits, temperatures, *filters)
    tokens = sample(side, logits, temperatures, keys(range(4), range(4)), thresholds)
    assert tokens.tolist() == [NOT_FINITE, NOT_FINITE, 2999, 2999]


@SIDES
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_only_a_row_with_a_logit_that_is_not_finite_is_reported(side, bad):
    logits, (temperatures, *filters) = randn(4, 3000), columns([(0, 0, 1, 0), (1, 9, 0.9, 0.1)] * 2)
    logits[0, 2999], logits[1], logits[2:, 7] = bad, bad, 50
    thresholds = getattr(find_thresholds, side)(logits, temperatures, *filters)
    tokens = sample(side, logits, temperatures, keys(range(4), range(4)), thresholds)
    assert tokens.tolist() == [NOT_FINITE, NOT_FINITE, 7, 7]
