import threading
import time
from types import SimpleNamespace

import pytest

from dist_engine.models import prefetch, storage
from dist_engine.models.prefetch import Prefetcher, PrefetchShare
from dist_engine.replica import rank
from tests.support.engines import assert_equal_to_reference, generate, start
from tests.support.processes import wait_until


@pytest.fixture
def pieces(monkeypatch):
    """Each piece that is read, as its file's name and its offset."""
    seen, read = [], prefetch._read_piece

    def note(path, offset):
        read(path, offset)
        seen.append((path.name, offset))

    monkeypatch.setattr(prefetch, "_read_piece", note)
    return seen


def test_a_rank_reads_only_its_own_files_and_only_a_window_ahead(tmp_path, pieces, monkeypatch):
    monkeypatch.setattr(prefetch, "_PIECE_BYTES", 60)
    paths = [tmp_path / str(n) for n in range(6)]
    for path in paths:
        path.write_bytes(bytes(100))
    prefetcher = Prefetcher(paths, PrefetchShare(nth=1, ranks=2, window=350))
    prefetcher.reached(paths[0])
    wait_until(lambda: len(pieces) == 3)
    assert sorted(pieces) == [("1", 0), ("1", 60), ("3", 0)]
    prefetcher.reached(paths[3])
    wait_until(lambda: len(pieces) == 6)
    assert sorted(pieces[3:]) == [("3", 60), ("5", 0), ("5", 60)]


def test_the_ranks_of_a_host_read_each_file_once_between_them(tiny, tmp_path, pieces, monkeypatch):
    model = tiny()
    model.model.save_pretrained(tmp_path, max_shard_size="60KB")
    monkeypatch.setattr(Prefetcher, "close", lambda self: self._pool.shutdown())
    with start(tmp_path, tp=2, dp=2, skip_tokenizer_init=True) as llm:
        assert_equal_to_reference(model, generate(llm, model.prompts(5)))
    files = sorted(path.name for path in tmp_path.glob("*.safetensors"))
    assert len(files) > 4 and sorted(name for name, _ in pieces) == files


def test_a_slow_load_that_progresses_outlasts_the_start_up_timeout(tiny, monkeypatch):
    model, read, slept = tiny(), storage.WeightFile.read, threading.Semaphore(12)

    disk = threading.Lock()

    def read_slowly(*arguments):
        with disk:
            if slept.acquire(blocking=False):
                time.sleep(0.5)
        return read(*arguments)

    start(model).close()  # so that no import counts against the timeout
    monkeypatch.setattr(storage.WeightFile, "read", read_slowly)
    with start(model, startup_timeout=5) as llm:
        assert_equal_to_reference(model, generate(llm, model.prompts(5)))
    assert not slept.acquire(blocking=False)


def test_a_host_that_holds_only_some_of_the_experts_reads_no_whole_files(tiny, pieces, monkeypatch):
    share_files = rank._share_files

    def on_a_host_of_its_own(link, *arguments):
        host = SimpleNamespace(ip=f"host {link.rank}")
        return share_files(SimpleNamespace(rank=link.rank, address=host, gather=link.gather), *arguments)

    monkeypatch.setattr(rank, "_share_files", on_a_host_of_its_own)
    monkeypatch.setattr(Prefetcher, "close", lambda self: self._pool.shutdown())
    start(tiny("qwen3_moe"), dp=2, ep=True).close()
    assert not pieces
    start(tiny("qwen3_moe"), dp=2).close()
    assert len(pieces) == 2
