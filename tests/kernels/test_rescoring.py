from types import SimpleNamespace

import pytest
import torch

from dist_engine.kernels import registry
from dist_engine.layers import draft_logits
from dist_engine.layers.draft_logits import RescoredLinear
from dist_engine.layers.linear import Linear
from dist_engine.layers.quantization import UNQUANTIZED

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("kernel", [registry.rescore_best.reference, registry.rescore_best.on_gpu])
@pytest.mark.parametrize(("ids", "depth"), [(256, 24), (1300, 2100)])
def test_the_largest_logit_of_each_class_becomes_exact_and_no_other_changes(kernel, ids, depth):
    x, weight = torch.randn(2, depth, device=DEVICE), torch.randn(ids, depth, device=DEVICE)
    rough = torch.randn(2, ids + 5, device=DEVICE)[:, :ids] - 9
    wanted, exact = rough.clone(), x.double() @ weight.double().T
    for row in range(2):
        for first in range(256):
            best = first + 256 * int(rough[row, first::256].argmax())
            wanted[row, best] = exact[row, best]
    torch.testing.assert_close(kernel(rough, x, weight), wanted, atol=1e-3, rtol=0)


def test_a_row_of_nans_touches_no_other_row():
    x, weight = torch.randn(2, 16, device=DEVICE), torch.randn(300, 16, device=DEVICE)
    logits = x @ weight.T
    wanted, logits[0] = logits[1].clone(), torch.nan
    torch.testing.assert_close(registry.rescore_best.on_gpu(logits, x, weight)[1], wanted, atol=1e-4, rtol=0)


def test_the_cheap_head_picks_the_exact_heads_token_where_4_bits_alone_often_do_not():
    x, weight = torch.randn(64, 256, device=DEVICE).half(), torch.randn(9000, 256, device=DEVICE).half() / 16
    head, exact = RescoredLinear(weight), x.float() @ weight.float().T

    def misses(logits):
        """But for ties in 16 bits."""
        return int((exact.max(1).values - exact.gather(1, logits.argmax(1, keepdim=True))[:, 0] > 0.01).sum())

    assert misses(head(x)) <= 1 and misses(registry.packed_linear(x, head.rough)) >= 6
    assert head.rough.nbytes < 0.3 * weight.nbytes


@pytest.mark.parametrize(
    ("kernel", "broken", "said"),
    [
        ("rescore_best", registry.rescore_best, None),
        ("rescore_best", lambda logits, x, weight: logits, "its rescoring is wrong for 1 tokens"),
        ("packed_linear", lambda x, weight: x.new_ones(len(x), len(weight)), "its GEMM is wrong for 1 tokens"),
        ("packed_linear", lambda x, weight: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_start_up_keeps_the_exact_head_if_a_kernel_fails_and_says_so(kernel, broken, said, monkeypatch, caplog):
    monkeypatch.setattr(draft_logits, "prove_weight_only", lambda *form: None)  # which refuses a CPU
    monkeypatch.setattr(registry, kernel, broken)
    head = SimpleNamespace(linear=(exact := Linear(UNQUANTIZED, torch.randn(600, 200, device=DEVICE).bfloat16())))
    chosen = draft_logits.cheap_head(head)
    assert head.linear is exact and isinstance(chosen.linear, RescoredLinear) == (said is None)
    assert said in caplog.text if said else not caplog.text
