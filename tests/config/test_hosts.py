"""The expected ranks are those of the examples in vLLM's guides to data-parallel and multi-node deployment."""

import pytest

from dist_engine import LLM
from dist_engine.config.engine import resolve
from dist_engine.config.hosts import head_address, local_ranks, spans_hosts
from dist_engine.errors import Refusal
from tests.support.launch import read


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        ("-tp 8 -pp 2 --nnodes 2 --node-rank 0", range(8)),
        ("-tp 8 -pp 2 --nnodes 2 --node-rank 1 --headless", range(8, 16)),
        ("-tp 4 -dp 2 -n 4 -r 3 -dpl 1 -dpr 1 --headless", range(6, 8)),
        ("-tp 4 -n 2 -dpl 0", range(0)),
        ("-dp 4 -tp 2 --data-parallel-size-local 2", range(4)),
        ("-dp 4 -tp 2 --data-parallel-size-local 2 --data-parallel-start-rank 2 --headless", range(4, 8)),
        ("-dp 4 -pp 2 -dpr 3 --headless", range(6, 8)),
        ("-dp 4 --data-parallel-size-local 0", range(0)),
        ("-dp 4 --data-parallel-size-local 4 --headless", range(4)),
    ],
)
def test_a_host_runs_the_ranks_that_it_would_in_vllm(tiny, flags, ranks):
    settings = resolve(read(f"{tiny(num_attention_heads=8, num_key_value_heads=2).path} {flags}"), "cpu").settings
    assert local_ranks(settings) == ranks and spans_hosts(settings)


@pytest.mark.parametrize("flags", ["", "-n 1 -r 0 --master-addr elsewhere", "-dp 2 -dpl 2 -dpr 0 -dpp 13345"])
def test_flags_that_describe_one_host_need_no_other(flags):
    assert not spans_hosts(read(f"m {flags}"))


@pytest.mark.parametrize(
    ("flags", "address"),
    [
        ("-n 2", ("127.0.0.1", 29501)),
        ("-dpa [fd00::1]", ("fd00::1", 29550)),
        ("--master-addr a --master-port 1", ("a", 1)),
        ("--master-addr a --master-port 1 -dpa b -dpp 2", ("b", 2)),
    ],
)
def test_the_head_is_at_either_of_vllms_addresses(flags, address):
    assert head_address(read(f"m {flags}")) == address


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("-tp 3 -n 2", "--nnodes 2 does not divide the layout's 3 ranks"),
        ("-tp 2 -n 2 -r 2 --headless", "--node-rank 2 is not below --nnodes 2"),
        ("-r 1 --headless", "--node-rank 1 is not below --nnodes 1"),
        ("-tp 2 -n 2 -r 1", "--node-rank 1 needs --headless"),
        ("-dp 2 -dpl 1 -dpr 1", "--data-parallel-start-rank 1 needs --headless"),
        ("-dp 2 -dpl 2 -dpr 1 --headless", "reaches replica 2, and --data-parallel-size 2 ends at 1"),
        ("-dp 4 -n 2 -dpl 1", "--data-parallel-size-local 1 contradicts --nnodes 2 --node-rank 0, which give 2"),
        ("-dpl 0 --headless", "would run nothing"),
        ("-tp 2 -n 2 --distributed-executor-backend ray", "--nnodes 2 cannot be used with .* ray"),
        ("-dp 2 -dpl 1 --data-parallel-backend ray", "--data-parallel-size-local 1 cannot be used with .* ray"),
        ("--master-port 65536", "--master-port cannot be"),
    ],
)
def test_flags_that_place_no_ranks_are_refused_by_name(tiny, flags, said):
    with pytest.raises(Refusal, match=said):
        resolve(read(f"{tiny().path} {flags}"), "cpu")


def test_only_serve_can_be_headless(tiny):
    with pytest.raises(Refusal, match="(?s)--headless takes no requests.*dist-engine serve"):
        LLM(str(tiny().path), headless=True)
