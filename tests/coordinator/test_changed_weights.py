"""All replicas serve the weights that the engine started with, whatever happens to the files."""

import os
import shutil
import signal

import pytest
import torch

from dist_engine.errors import Refusal
from dist_engine.models.checkpoint import Checkpoint
from dist_engine.models.checksum import checksum
from tests.support.engines import assert_equal_to_reference, generate, start
from tests.support.faults import one_bit_flipped
from tests.support.processes import all_ready, pids_of, wait_until


@pytest.fixture
def folders(tiny, tmp_path):
    """Holds a model, and a drafter for it."""
    for name in ("model", "drafter"):
        shutil.copytree(tiny().path, tmp_path / name)
    return tmp_path


def start_with_drafter(folders, **settings):
    drafts = {"model": str(folders / "drafter"), "num_speculative_tokens": 2}
    return start(folders / "model", speculative_config=drafts, **settings)


@pytest.mark.slow
def test_a_restart_refuses_one_changed_bit_of_the_model_or_its_drafter_and_takes_the_old_weights_back(tiny, folders):
    def replica():
        return llm.status()["replicas"][1]

    def await_outcome(earlier_failure):
        wait_until(lambda: replica()["last_failure"] != earlier_failure or replica()["state"] == "ready", 90)
        assert replica()["state"] != "ready"
        assert "loaded other weights" in replica()["last_failure"]

    with start_with_drafter(folders, dp=2, distributed_executor_backend="mp") as llm:
        with one_bit_flipped(folders / "model/model.safetensors"):
            os.kill(pids_of(llm.status())[1], signal.SIGKILL)
            await_outcome(wait_until(lambda: replica()["last_failure"]))
            assert_equal_to_reference(tiny(), generate(llm, tiny().prompts(5, 9)))
        with one_bit_flipped(folders / "drafter/model.safetensors"):
            await_outcome(replica()["last_failure"])
        wait_until(lambda: all_ready(llm.status()), 90)


@pytest.mark.parametrize("changed", ["model/model.safetensors", "drafter/model.safetensors", "model/config.json"])
def test_a_file_that_is_replaced_during_the_first_load_is_refused(folders, monkeypatch, changed):
    load = Checkpoint.load

    def load_during_a_save(*arguments):
        os.replace(shutil.copy(folders / changed, folders / "new"), folders / changed)
        load(*arguments)

    monkeypatch.setattr(Checkpoint, "load", load_during_a_save)
    with pytest.raises(Refusal, match=f"{changed} changed while the model was loading"):
        start_with_drafter(folders)


def test_the_checksum_shows_any_changed_byte_and_any_swap_of_rows():
    weight = torch.randn(301, 128, generator=torch.Generator().manual_seed(0)).bfloat16()
    variants = [weight]
    for position in range(0, weight.nbytes, 997):
        variants.append(weight.clone())
        variants[-1].view(torch.uint8).view(-1)[position] ^= 128
    for rows in ([0, 1], [0, 128], [299, 300]):
        variants.append(weight.clone())
        variants[-1][rows] = weight[rows[::-1]]
    assert len({checksum([variant]) for variant in variants}) == len(variants)
    assert checksum([weight.clone()]) == checksum([weight])
