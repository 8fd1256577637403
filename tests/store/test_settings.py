"""vLLM's ways to ask for a store, and what is refused."""

import json

import pytest

from dist_engine.cli.main import run
from dist_engine.config.settings import Settings
from dist_engine.config.store import read_store
from dist_engine.errors import Refusal
from tests.support.engines import start


def connector(name, **extra):
    return {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": extra}


def store_for(**values):
    return read_store(Settings.of({"model": "m", "tensor_parallel_size": 2, "data_parallel_size": 2} | values))


OFFLOADING = connector("OffloadingConnector", cpu_bytes_to_use=2**31)


@pytest.mark.parametrize(
    "values",
    [
        {"kv_offloading_size": "2"},
        {"kv_transfer_config": json.dumps(OFFLOADING)},
        {"kv_transfer_config": connector("OffloadingConnector", cpu_bytes_to_use="2147483648", block_size=64)},
        {"kv_transfer_config": connector("SimpleCPUOffloadConnector", cpu_bytes_to_use_per_rank=2**29)},
        {"kv_transfer_config": connector("MultiConnector", connectors=[OFFLOADING])},
        {"kv_transfer_config": connector("OffloadingConnector"), "kv_offloading_size": 2},
    ],
)
def test_each_spelling_gives_the_same_size(values):
    assert store_for(**values).memory_bytes == 2**31


@pytest.mark.parametrize("values", [{}, {"kv_offloading_size": 0}, {"kv_transfer_config": "{}"}])
def test_empty_values_ask_for_no_store(values):
    assert store_for(**values) is None


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"kv_transfer_config": connector("LMCacheConnectorV1")}, "(?s)LMCacheConnectorV1.*Use OffloadingConnector"),
        ({"kv_transfer_config": connector("OffloadingConnector")}, "gives no size"),
        ({"kv_transfer_config": connector("OffloadingConnector", cpu_bytes=1)}, "unknown field `cpu_bytes`"),
        ({"kv_transfer_config": connector("OffloadingConnector", cpu_bytes_to_use=-1)}, "cpu_bytes_to_use"),
        ({"kv_transfer_config": connector("OffloadingConnector", secondary_tiers=[{"type": "obj"}])}, "'obj'"),
        ({"kv_offloading_size": 1, "block_size": 24}, "--block-size 24"),
        ({"kv_offloading_size": 1, "enable_prefix_caching": False}, "--no-enable-prefix-caching"),
    ],
)
def test_what_cannot_work_is_refused_by_name(values, said):
    with pytest.raises(Refusal, match=said):
        store_for(**values)


@pytest.mark.parametrize(("gib", "said"), [(2**20, "needs 1048576.0 GiB of this host's"), (1e-6, "Raise --kv-off")])
def test_a_size_that_cannot_work_here_is_refused_at_start_up(tiny, gib, said):
    with pytest.raises(Refusal, match=said):
        start(tiny(), tp=2, kv_offloading_size=gib)


@pytest.mark.usefixtures("without_interpreter")
def test_check_passes_with_a_note_where_the_host_is_too_small(tiny, capsys):
    assert run(["check", str(tiny().path), "--device", "cpu", "--kv-offloading-size", "1048576"]) == 0
    assert "`serve` would refuse" in capsys.readouterr().out
