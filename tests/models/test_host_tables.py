"""The n-gram table is held once on a host, whichever ranks come and go."""

import gc
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from dist_engine.errors import Refusal
from dist_engine.layers import host_table
from dist_engine.models import host_tables
from dist_engine.models.loader import build_model, load_weights
from dist_engine.parallel.groups import Groups
from dist_engine.parallel.layout import ParallelRank
from dist_engine.parallel.shared_memory import SharedMemory
from tests.support.checkpoints import save_tiny
from tests.support.engines import assert_equal_to_reference, generate, start, tokens_of
from tests.support.processes import pids_of, wait_until


def shared_files(pid):
    """The inodes of the anonymous files of ours that a process maps."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "/memfd:dist-engine-" in line}


def test_those_who_ask_at_once_get_the_same_memory_until_the_last_lets_go(tmp_path):
    key = str(tmp_path)
    with ThreadPoolExecutor(6) as pool:
        holders = list(pool.map(lambda _: SharedMemory(key, 8192), range(6)))
    holders[0].bytes[5] = 7
    assert [int(holder.bytes[5]) for holder in holders] == [7] * 6
    assert not SharedMemory(f"another {key}", 8192).bytes.any()
    del holders[:-1]
    assert SharedMemory(key, 8192).bytes[5] == 7
    holders.clear()
    gc.collect()
    assert not SharedMemory(key, 8192).bytes.any()


@pytest.mark.slow
def test_all_ranks_map_one_table_and_a_restarted_replica_finds_it_again(tiny):
    model = tiny("qwen4_exp")
    prompts = model.prompts(40, 30, 20, 10)
    with start(model, dp=2, distributed_executor_backend="mp") as llm:
        first, second = pids_of(llm.status())
        (table,) = shared_files(first)
        assert shared_files(second) == {table}
        wanted = generate(llm, prompts, max_tokens=100)

        def generated():
            return sum(replica["generation_tokens"] for replica in llm.status()["replicas"])

        with ThreadPoolExecutor() as pool:
            before = generated()
            running = pool.submit(generate, llm, prompts, max_tokens=100)
            wait_until(lambda: generated() > before + 40, pause=0.002)
            os.kill(first, signal.SIGKILL)
            assert tokens_of(running.result()) == tokens_of(wanted)
        wait_until(lambda: llm.status()["replicas"][0]["restarts"] == 1)
        wait_until(lambda: llm.status()["replicas"][0]["state"] == "ready")
        restarted, _ = pids_of(llm.status())
        assert restarted != first and shared_files(restarted) == {table}
        assert_equal_to_reference(model, generate(llm, prompts))


def test_a_second_engine_reads_no_piece_again_unless_its_files_have_changed(tmp_path, monkeypatch):
    model = save_tiny(tmp_path, "qwen4_exp")
    monkeypatch.setattr(host_table, "_PIECE_BYTES", 2000)  # so that each of the three shards has three pieces
    opened = []
    open_file = host_tables.WeightFile
    monkeypatch.setattr(host_tables, "WeightFile", lambda path: opened.append(path) or open_file(path))
    with start(model) as first:
        with start(model):
            assert len(opened) == 9
        old_results = generate(first, model.prompts(21))
        assert_equal_to_reference(model, old_results)

        model.model.get_decoder().layers[2].ple.ple_embedding.ngram_embedding.weight.data.neg_()
        model.model.save_pretrained(tmp_path)
        with start(model) as changed:
            assert_equal_to_reference(model, generate(changed, model.prompts(21)))
        assert tokens_of(generate(first, model.prompts(21))) == tokens_of(old_results)


def test_the_checksum_by_which_replicas_agree_covers_the_table(tmp_path):
    def load_checksum():
        config = resolve(Settings(model=str(tmp_path)), "cpu")
        model = build_model(config, ParallelRank(0), Groups(), torch.device("cpu"))
        load_weights(model, lambda done: None)
        return model.context.weights.checksum

    model = save_tiny(tmp_path, "qwen4_exp").model
    first = load_checksum()
    assert load_checksum() == first
    model.get_decoder().layers[2].ple.ple_embedding.ngram_embedding.weight.data[200, 3] += 1
    model.save_pretrained(tmp_path)
    assert load_checksum() != first


def test_a_table_that_the_host_has_no_memory_for_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(host_tables, "free_host_memory", lambda: 1000)
    with pytest.raises(Refusal, match="The n-gram table needs .* of host memory"):
        start(save_tiny(tmp_path, "qwen4_exp"))
