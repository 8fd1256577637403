"""Shared-prefix attention at a tiny model's sizes, where it would never pay."""

from dist_engine.attention import dcp, shared_prefixes
from dist_engine.attention.backends import torch_backend


def share_short_prefixes(monkeypatch):
    """Return a list that gets the groups of each batch in which the backend TORCH reads some keys once."""
    monkeypatch.setattr(shared_prefixes, "_COMPARED_TOKENS", 1)
    monkeypatch.setattr(shared_prefixes, "_MIN_PREFIX_TOKENS", 8)
    monkeypatch.setattr(shared_prefixes, "_MIN_DRAFT_KEYS", 4)
    monkeypatch.setattr(shared_prefixes, "KEY_ALIGNMENT", 2)
    monkeypatch.setattr(shared_prefixes, "_MIN_WINDOW", 1)
    monkeypatch.setattr(shared_prefixes, "MIN_SAVED_BYTES", 1)
    monkeypatch.setattr(dcp, "_MIN_PREFIX_TO_MOVE_QUERIES", 8)
    seen = []
    shared_pieces = torch_backend._shared_pieces

    def record(batch, shared):
        if len(shared.firsts):
            seen.append(shared)
        return shared_pieces(batch, shared)

    monkeypatch.setattr(torch_backend, "_shared_pieces", record)
    return seen
