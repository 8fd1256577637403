"""The media CPU and STORAGE, with a real store."""

import time
from array import array

import msgspec
import pytest

from dist_engine.cache.keys import PrefixKeys
from dist_engine.kv_events.announcer import Announcer
from dist_engine.kv_events.store import StoreWatcher
from dist_engine.store.client import CopiedRange
from dist_engine.store.messages import Changed, Located
from tests.support.engines import generate, start
from tests.support.indexer import Indexer, Subscriber, branching_prompts, events_config
from tests.support.stand_in_worker import layout_of
from tests.support.stores import await_settled, on_disk, store_count

KIB = 1 << 10
STORED = ("CPU", "STORAGE")
# Each has a family, its settings, the bytes of the store's memory and of its disk, and what an indexer must be told.
ENGINES = {
    "pages": ("llama", {"num_gpu_blocks_override": 10}, 52 * KIB, 128 * KIB, {}),
    "blocks of two pages": ("deepseek_v32", {"block_size": 32, "num_gpu_blocks_override": 6}, 112 * KIB, 160 * KIB, {}),
    "windows": ("gemma3", {"num_gpu_blocks_override": 14}, 112 * KIB, 320 * KIB, {"num_groups": 2}),
    "states": ("qwen3_5", {"block_size": 32, "num_gpu_blocks_override": 8}, 400 * KIB, 480 * KIB, {"num_groups": 2}),
}


def await_events(llm):
    """Wait until all that the store has done is published. It reports every 50 ms, and each flush is a round trip."""
    flush = llm._engine._coordinator.flush_store
    flush()
    time.sleep(0.06)
    for _ in range(3):
        flush()


def expected_hit(indexer, prompt):
    """A hit comes from the replica's own cache or from the store, whichever has more."""
    return max(indexer.cached_tokens(prompt, media=["GPU"]), indexer.cached_tokens(prompt, media=STORED))


def hit_in_blocks(llm, prompt, block_size):
    """The store can add some pages of one more block, which no event can name."""
    return generate(llm, [prompt], max_tokens=1)[0].num_cached_tokens // block_size * block_size


@pytest.mark.slow
@pytest.mark.parametrize("name", ENGINES)
def test_the_indexer_predicts_hits_while_every_tier_evicts(tiny, tmp_path, name):
    family, settings, memory_bytes, disk_bytes, told = ENGINES[name]
    settings = settings | on_disk(tmp_path / "disk", memory_bytes, max_bytes=disk_bytes)
    subscriber = Subscriber(f"ipc://{tmp_path}/replay", **told)
    prompts = branching_prompts(12, scale=2)
    order = [prompts[index] for last in range(12) for index in (last, max(last - 3, 0))]
    with start(tiny(family), max_model_len=160, kv_events_config=events_config(tmp_path), **settings) as llm:
        for prompt in order:
            await_events(llm)
            predicted = expected_hit(subscriber.catch_up(), prompt)
            assert hit_in_blocks(llm, prompt, settings.get("block_size", 16)) == predicted
        await_settled(llm)
        assert store_count(llm.status(), "hit_tokens", "cpu") > 0
        assert store_count(llm.status(), "hit_tokens", "disk") > 0
        removed = {event["medium"] for event in subscriber.events if event["type"] == "BlockRemoved"}
        assert removed == {"GPU", *STORED}
        llm.reset_prefix_cache()
        await_events(llm)
        assert not any(subscriber.catch_up().held.values())


def test_what_an_earlier_server_left_on_disk_is_announced_once_it_is_loaded(tiny, tmp_path):
    prompt = list(range(70))
    with start(tiny(), **on_disk(tmp_path / "disk")) as llm:
        generate(llm, [prompt], max_tokens=1)
    subscriber = Subscriber(f"ipc://{tmp_path}/replay")
    with start(tiny(), kv_events_config=events_config(tmp_path), **on_disk(tmp_path / "disk")) as llm:
        assert hit_in_blocks(llm, prompt, 16) == 64
        await_events(llm)
        indexer = subscriber.catch_up()
    assert [indexer.cached_tokens(prompt, media=[medium]) for medium in ("GPU", *STORED)] == [64, 64, 64]


class ScriptedStores:
    """A leader's client, for two hosts whose answers the test gives."""

    def __init__(self, *copied):
        self.take_copied = [[], list(copied)].pop
        self.next_number = lambda: 0

    def subscribe(self, on_change):
        self.report = on_change

    def ask(self, question, on_answers):
        self.pages, self.answer = question.keys, on_answers


def test_a_block_is_on_disk_only_while_every_host_has_all_of_its_pages():
    layout, tokens = layout_of((None,), (1,), size=32), array("i", range(32))
    keys = PrefixKeys(b"", tokens, 32)
    keys.up_to(1)
    stores = ScriptedStores(CopiedRange(keys, PrefixKeys(b"", tokens, 16), range(1)))
    announcer, indexer = Announcer(layout), Indexer()
    StoreWatcher(announcer, layout, stores).locate_copied()
    stores.answer([Located(0, {"cpu": [b"\1\1"], "disk": [flags]}) for flags in (b"\1\0", b"\0\0")])

    def hit_after(host, change, page):
        stores.report(host, Changed("disk", change, 0, [stores.pages[page]]))
        indexer.apply(msgspec.to_builtins(announcer.take_events()))
        return indexer.cached_tokens([*tokens, 0], media=["STORAGE"])

    assert hit_after(1, "added", 0) == 0
    assert hit_after(1, "added", 1) == 0
    assert hit_after(0, "removed", 0) == 0
    assert hit_after(0, "added", 1) == 0
    assert hit_after(0, "added", 0) == 32
    assert hit_after(1, "removed", 0) == 0


def test_a_page_that_two_branches_share_takes_both_of_their_blocks_with_it():
    layout = layout_of((None,), (1,), size=32)
    branches = [array("i", [*range(20), *[last] * 12]) for last in (1, 2)]
    copied = [CopiedRange(PrefixKeys(b"", tokens, 32), PrefixKeys(b"", tokens, 16), range(1)) for tokens in branches]
    for branch in copied:
        branch.keys.up_to(1)
    stores = ScriptedStores(*copied)
    announcer, indexer = Announcer(layout), Indexer()
    StoreWatcher(announcer, layout, stores).locate_copied()

    def hits():
        indexer.apply(msgspec.to_builtins(announcer.take_events()))
        return [indexer.cached_tokens([*tokens, 0], media=["CPU"]) for tokens in branches]

    stores.answer([Located(0, {"cpu": [b"\1" * 4]})])
    assert hits() == [32, 32]
    stores.report(0, Changed("cpu", "removed", 0, stores.pages[:1]))
    assert hits() == [0, 0]
