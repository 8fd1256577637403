"""The kernel that copies between the cache and the store, and its proof."""

import pytest
import torch

from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from dist_engine.errors import Refusal
from dist_engine.kernels import registry
from dist_engine.store.entries import whole_forms
from dist_engine.worker.store_copies import prove_copies

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize(("row_bytes", "tokens"), [(6, 3), (256, 400), (576, 37), (40_000, 2)])
def test_the_kernel_copies_its_rows_and_no_other_byte(row_bytes, tokens):
    heads = 3
    source = torch.randint(256, (tokens, heads, row_bytes), dtype=torch.uint8)
    places = torch.randperm(tokens + 2)[:tokens]
    wanted = torch.zeros(heads, tokens + 2, row_bytes, dtype=torch.uint8)
    wanted[:, places] = source.transpose(0, 1)
    outer = torch.stack([torch.arange(tokens) * heads, places], dim=1) * row_bytes
    inner = torch.arange(heads)[:, None] * torch.tensor([1, tokens + 2]) * row_bytes
    target = torch.zeros(wanted.numel(), dtype=torch.uint8, device=DEVICE)
    registry.copy_rows.on_gpu(outer.to(DEVICE), inner.to(DEVICE), source.flatten().to(DEVICE), target, row_bytes)
    assert torch.equal(target.cpu(), wanted.flatten())


def test_start_up_catches_a_copy_that_leaves_out_a_head(tiny, monkeypatch):
    forms = whole_forms(resolve(Settings(model=str(tiny().path)), DEVICE.type))
    prove_copies(forms, DEVICE)
    sound = registry.copy_rows
    monkeypatch.setattr(registry, "copy_rows", lambda outer, inner, *rest: sound(outer, inner[:-1], *rest))
    with pytest.raises(Refusal, match="to host memory and back changes"):
        prove_copies(forms, DEVICE)
