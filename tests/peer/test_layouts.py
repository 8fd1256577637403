"""A prompt that one engine computed, as another with another layout goes on from it, over real NIXL."""

import socket

import pytest

from dist_engine.config.transfer import SIDE_CHANNEL_PORT
from dist_engine.errors import Refusal
from tests.support.adapters import generate_with, save_adapter
from tests.support.checkpoints import overflowing
from tests.support.engines import assert_equal_to_reference, generate, start
from tests.support.peers import FIRST_HALF, hosts_with_nixl, with_nixl
from tests.support.processes import wait_until
from tests.support.rl import trained
from tests.support.stores import await_settled, cached, store_count

pytestmark = pytest.mark.slow


@pytest.fixture
def hosts():
    with hosts_with_nixl() as hosts:
        yield hosts


def hand_over(prefill, decode, prompts):
    firsts = generate(prefill, prompts, max_tokens=1, extra_args={"kv_transfer_params": FIRST_HALF})
    return [
        generate(decode, [prompt], extra_args={"kv_transfer_params": first.kv_transfer_params})[0]
        for prompt, first in zip(prompts, firsts, strict=True)
    ]


def assert_hands_over(model, prefill, decode, seed, expected):
    results = hand_over(prefill, decode, model.prompts(203, 160, 9, seed=seed))
    assert cached(results) == expected
    assert_equal_to_reference(model, results)
    await_settled(prefill)
    await_settled(decode)
    assert store_count(decode.status(), "hit_tokens", "peer") == sum(expected)
    assert store_count(decode.status(), "failures", "peer") == 0


# The hits in each direction are the sender's whole blocks, but never the last token.
@pytest.mark.parametrize(
    ("family", "first", "second", "there", "back"),
    [
        ("llama", {"tp": 4}, {"pp": 2, "block_size": 128}, [192, 144, 0], [128, 128, 0]),
        ("gpt_oss", {"tp": 2, "dcp": 2}, {"dp": 2}, [192, 144, 0], [192, 144, 0]),
        ("deepseek_v3", {"tp": 3, "dcp": 3, "interleave": 4}, {"tp": 2}, [192, 144, 0], [192, 144, 0]),
        ("deepseek_v4", {"tp": 2, "dcp": 2}, {}, [192, 144, 0], [192, 144, 0]),
        ("qwen3_5", {}, {"tp": 2, "dcp": 2}, [192, 144, 0], [192, 128, 0]),
    ],
)
def test_either_engine_decodes_what_the_other_prefilled_as_transformers_does(
    tiny, hosts, family, first, second, there, back
):
    model = tiny(family)
    with start(model, **first, **with_nixl()) as one, start(model, **second, **with_nixl()) as other:
        assert_hands_over(model, one, other, seed=1, expected=there)
        assert_hands_over(model, other, one, seed=2, expected=back)


def test_an_engine_with_other_weights_computes_the_prompt_and_counts_that(tiny, hosts, tmp_path):
    model = tiny()
    with (
        start(overflowing(model, tmp_path, value=1), **with_nixl("kv_producer")) as prefill,
        start(model, **with_nixl("kv_consumer")) as decode,
    ):
        results = hand_over(prefill, decode, model.prompts(100))
        assert cached(results) == [0]
        wait_until(lambda: store_count(decode.status(), "failures", "peer") == 1)
    assert_equal_to_reference(model, results)


def test_two_engines_share_their_cache_only_while_they_have_the_same_version(tiny, hosts, tmp_path):
    model = tiny()
    second = trained(model, tmp_path / "second")
    with start(model, **with_nixl()) as prefill, start(model, **with_nixl()) as decode:
        for seed, (updated, expected) in enumerate([(decode, 0), (prefill, 96)]):
            updated.update_weights(second.path)
            results = hand_over(prefill, decode, model.prompts(100, seed=seed))
            assert cached(results) == [expected]
            assert_equal_to_reference(second, results)


def test_a_side_channels_port_that_is_taken_is_refused(tiny, hosts, monkeypatch):
    monkeypatch.setenv(SIDE_CHANNEL_PORT, "5600")
    with socket.create_server(("127.0.0.1", 5600)), pytest.raises(Refusal, match="5600: Address already in use"):
        start(tiny(), **with_nixl())


def test_a_decode_engine_takes_a_prefill_only_under_the_same_adapter(tiny, hosts, tmp_path):
    model = tiny()
    same, other = (save_adapter(model, tmp_path / str(seed), seed) for seed in range(2))
    prompts = model.prompts(100)
    settings = {"enable_lora": True, **with_nixl()}
    with start(model, **settings) as prefill, start(model, tp=2, **settings) as decode:
        (first,) = generate_with(prefill, prompts, [same], max_tokens=1, extra_args={"kv_transfer_params": FIRST_HALF})
        ticket = {"kv_transfer_params": first.kv_transfer_params}
        for adapter, expected in ((other, 0), (same, 96)):
            results = generate_with(decode, prompts, [adapter], extra_args=ticket)
            assert cached(results) == [expected]
            assert_equal_to_reference(adapter, results)
