"""Writes histograms in Prometheus' text format.

prometheus-client makes objects for each bucket, and sorts and escapes its labels anew. With hundreds of replicas that
takes tenths of a second, in the process whose coordinator passes on every token.
"""

from collections.abc import Iterator, Mapping
from itertools import accumulate

from dist_engine.coordinator.stats import Histogram

_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})


def histogram_lines(name: str, meaning: str, model: str, by_replica: Mapping[int, Histogram]) -> Iterator[str]:
    yield f"# HELP {name} {meaning}\n"
    yield f"# TYPE {name} histogram\n"
    model_label = f'model_name="{model.translate(_ESCAPES)}"'
    for replica, histogram in by_replica.items():
        totals = list(accumulate(histogram.counts))
        for bound, total in zip([*histogram.bounds, "+Inf"], totals, strict=True):
            yield f'{name}_bucket{{engine="{replica}",le="{bound}",{model_label}}} {total}.0\n'
        yield f'{name}_count{{engine="{replica}",{model_label}}} {totals[-1]}.0\n'
        yield f'{name}_sum{{engine="{replica}",{model_label}}} {histogram.total}\n'
