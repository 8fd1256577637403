"""The keys of the prefix cache."""

import hashlib
import operator
import struct

import pytest

from dist_engine.cache.block_pool import GroupBlocks
from dist_engine.cache.keys import KeyMaker, PrefixKeys, engine_seed
from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from dist_engine.protocol import Prompt
from tests.support.engines import generate, start

TOKENS = list(range(1000, 1040))
MAKER = KeyMaker(b"seed", tokens_per_block=4)


def test_a_key_is_the_hash_of_its_whole_prefix_however_the_keys_grew():
    tokens = Prompt.of(TOKENS[:10]).token_ids()
    keys = PrefixKeys(b"seed", tokens, tokens_per_block=4)
    keys.up_to(2)
    tokens.extend(TOKENS[10:])
    wanted = [hashlib.sha256(b"seed" + struct.pack(f"<{n}i", *TOKENS[:n])).digest() for n in range(4, 41, 4)]
    assert keys.up_to(10) == wanted


def test_a_later_turn_takes_its_keys_from_the_earlier_one_but_not_from_another_salt():
    maker = KeyMaker(b"seed", tokens_per_block=4)
    tokens = list(range(1500))
    earlier = maker.for_prompt(Prompt.of(tokens[:1100]))
    edited = [*tokens[:600], 7, *tokens[601:]]
    for turn, salt, num_reused in ((tokens, b"", 256), (edited, b"", 128), (tokens, b"salt", 0)):
        keys = maker.for_prompt(Prompt.of(turn, salt))
        seed = hashlib.sha256(b"seed\0" + salt).digest()
        assert keys == [hashlib.sha256(seed + struct.pack(f"<{n}i", *turn[:n])).digest() for n in range(4, 1501, 4)]
        assert sum(map(operator.is_, keys, earlier)) == num_reused


def test_only_the_most_recently_used_keys_are_kept(monkeypatch):
    monkeypatch.setattr("dist_engine.cache.keys._MAX_RUNS", 2)
    maker = KeyMaker(b"seed", tokens_per_block=1)
    first, second, first_again, _, first_at_last, second_at_last = (
        maker.for_prompt(Prompt.of([token] * 128))[0] for token in (1, 2, 1, 3, 1, 2)
    )
    assert first is first_again is first_at_last
    assert second is not second_at_last


def test_a_scheduler_continues_the_routers_keys_without_computing_them_again():
    prompt = Prompt.of(TOKENS[:22])
    prompt.keys = MAKER.for_prompt(prompt)
    keys = MAKER.for_request(prompt, Prompt.of(TOKENS).token_ids()).up_to(10)
    assert keys == MAKER.for_prompt(Prompt.of(TOKENS))
    assert keys[4] is prompt.keys[4]


@pytest.mark.parametrize("router", [KeyMaker(b"other", 4), KeyMaker(b"seed", 8), KeyMaker(b"seed", 4, 30)], ids=str)
def test_keys_from_another_seed_block_size_or_rope_are_not_adopted(router):
    prompt = Prompt.of(TOKENS)
    prompt.keys = router.for_prompt(prompt)
    assert MAKER.for_prompt(prompt) == MAKER.for_prompt(Prompt.of(TOKENS)) != prompt.keys


def test_the_seed_follows_what_is_cached_and_not_names_or_the_layout(tiny, tmp_path):
    def seed(model=None, platform=("TORCH",), **settings):
        return engine_seed(resolve(Settings(model=str(model or tiny().path), **settings), "cpu"), platform)

    (tmp_path / "config.json").write_bytes((tiny().path / "config.json").read_bytes())
    sharded = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
    assert seed() == seed(tmp_path) == seed(block_size=8, **sharded) == seed(platform=["TRITON"])
    assert seed(deterministic=True) == seed(deterministic=True, tensor_parallel_size=2)
    different = [
        seed(),
        seed(dtype="float16"),
        seed(kv_cache_dtype="fp8"),
        seed(quantization="fp8"),
        seed(hf_overrides={"rms_norm_eps": 0.5}),
        seed(deterministic=True),
        seed(deterministic=True, platform=["TRITON"]),
        seed(deterministic=True, **sharded),
    ]
    assert len(set(different)) == len(different)


def test_caches_at_tp_2_with_dcp_2_and_at_tp_1_have_the_same_keys_at_their_common_boundaries(tiny, monkeypatch):
    published = []
    publish = GroupBlocks.publish
    monkeypatch.setattr(GroupBlocks, "publish", lambda *given: (published.append(given[-1]), publish(*given)))

    def cached_keys(**layout):
        published.clear()
        with start(tiny(), block_size=8, **layout) as llm:
            generate(llm, tiny().prompts(50), max_tokens=20)
        return list(published)

    every_8_tokens = cached_keys()
    every_16_tokens = cached_keys(tp=2, dcp=2)
    assert len(every_16_tokens) == 4, "three blocks of the prompt, and one that the reply fills"
    assert every_16_tokens == every_8_tokens[1::2]
