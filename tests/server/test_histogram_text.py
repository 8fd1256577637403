import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client import Histogram as LibraryHistogram
from prometheus_client.parser import text_string_to_metric_families

from dist_engine.coordinator.stats import Histogram
from dist_engine.server.histogram_text import histogram_lines


@pytest.mark.parametrize("model", ["m", 'a "b"\\n\nvllm:forged{} 1 é'])
def test_histograms_read_as_prometheus_clients_own_do(model):
    bounds = [0.001, 0.25, 20.0]
    registry = CollectorRegistry()
    theirs = LibraryHistogram("vllm:wait", "Waits.", ["model_name", "engine"], buckets=bounds, registry=registry)
    ours = {0: Histogram(bounds), 7: Histogram(bounds)}
    for replica, value in [(0, 0.25), (0, 3.5), (0, 1e9), (7, 1e-7)]:
        theirs.labels(model, replica).observe(value)
        ours[replica].observe(value)

    (seen,) = text_string_to_metric_families("".join(histogram_lines("vllm:wait", "Waits.", model, ours)))
    wanted, *_created = text_string_to_metric_families(generate_latest(registry).decode())
    assert seen == wanted
