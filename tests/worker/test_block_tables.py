import pytest

from tests.support.engines import assert_equal_to_reference, generate, start


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_turns_whose_histories_move_in_bulk_equal_the_reference(tiny, family, monkeypatch):
    """With limits so low that a short history is a long one, and a step has both kinds of run."""
    monkeypatch.setattr("dist_engine.worker.block_tables._LONG_RUN_BYTES", 12)
    monkeypatch.setattr("dist_engine.cache.block_pool._MIN_BULK_BLOCKS", 2)
    monkeypatch.setattr("dist_engine.cache.block_pool._BLOCKS_PER_RUN", 2)
    monkeypatch.setattr("dist_engine.cache.keys._BLOCKS_PER_RUN", 2)
    model = tiny(family)
    history = [1 + index * 7 % 50 for index in range(120)]
    with start(model, max_num_batched_tokens=64) as llm:
        for length in (70, 100, 120):
            results = generate(llm, [[3, 4, 5], history[:length]], max_tokens=3)
            assert_equal_to_reference(model, results)
    assert results[1].num_cached_tokens == 96
