"""Which cache groups are announced as one. An event's `group_idx` is the number of such a track."""

from collections.abc import Sequence
from typing import NamedTuple

from dist_engine.cache.retention import Retention, State, Window
from dist_engine.kv_events.wire import GroupKind


class Track(NamedTuple):
    """Cache groups with one retention. A block counts as cached while all of them have it, as a hit needs."""

    groups: tuple[int, ...]
    group_idx: int | None = None
    kind: GroupKind | None = None
    window: int | None = None


def tracks_of(retentions: Sequence[Retention]) -> list[Track]:
    """Return the tracks of a model's groups, full attention first.

    A model's only track has no number and no kind. Routers skip a kind other than full attention, so they would
    otherwise see nothing of a model whose layers all have a window.
    """
    distinct = sorted(dict.fromkeys(retentions), key=lambda retention: _kind(retention) != "full_attention")
    if len(distinct) == 1:
        return [Track(tuple(range(len(retentions))))]
    tracks = []
    for index, retention in enumerate(distinct):
        groups = tuple(group for group, other in enumerate(retentions) if other == retention)
        window = retention.size if isinstance(retention, Window) else None
        tracks.append(Track(groups, index, _kind(retention), window))
    return tracks


def _kind(retention: Retention) -> GroupKind:
    match retention:
        case Window():
            return "sliding_window"
        case State():
            return "mamba"  # vLLM's word for any recurrent state
        case _:
            return "full_attention"
