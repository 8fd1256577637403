"""The disk tier: what survives a restart, what is ignored, and what a bad disk costs."""

import hashlib
import os
import shutil
import stat

import pytest

from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from dist_engine.errors import Refusal
from dist_engine.replica.weights_digest import file_digest
from dist_engine.store import entries
from tests.support.engines import assert_equal_to_reference, generate, start
from tests.support.faults import one_bit_flipped
from tests.support.processes import wait_until
from tests.support.stores import cached, entry_files, on_disk, store_count


def serve(model, folder, prompts, tier=None, failures=0, **settings):
    """Start an engine, and return its results once it has counted so many failures of the disk."""
    with start(model, **settings, **on_disk(folder, **tier or {})) as llm:
        results = generate(llm, prompts)
        wait_until(lambda: store_count(llm.status(), "failures", "disk") >= failures, 10)
        return results


@pytest.fixture(scope="module")
def written(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    serve(tiny(), folder, tiny().prompts(100))
    return folder


@pytest.fixture
def folder(written, tmp_path):
    """It has the six pages of the tiny model's first prompt of 100 tokens."""
    return shutil.copytree(written, tmp_path / "store")


def test_only_the_owner_can_read_the_files(written):
    assert len(entry_files(written)) == 6
    assert {stat.S_IMODE(path.stat().st_mode) for path in written.rglob("*")} == {0o700, 0o600}


def test_a_copy_of_the_model_hits_and_one_with_another_bit_does_not(tiny, folder, tmp_path):
    copy = shutil.copytree(tiny().path, tmp_path / "another name")
    with one_bit_flipped(copy / "model.safetensors"):
        assert cached(serve(copy, folder, tiny().prompts(100))) == [0]
    assert cached(serve(copy, folder, tiny().prompts(100))) == [96]


def test_another_config_finds_nothing(tiny, folder):
    assert cached(serve(tiny(), folder, tiny().prompts(100), hf_overrides={"rms_norm_eps": 0.1})) == [0]


def test_another_format_has_other_names(tiny, monkeypatch):
    (form,) = entries.whole_forms(resolve(Settings(model=str(tiny().path)), "cpu"))
    digest = form.digest
    monkeypatch.setattr(entries, "FORMAT", entries.FORMAT + 1)
    assert form.digest != digest


def flip_a_bit(files):
    data = bytearray(files[0].read_bytes())
    data[-1] ^= 1
    files[0].write_bytes(data)


def swap_two(files):
    first, second = files[0].read_bytes(), files[1].read_bytes()
    files[0].write_bytes(second)
    files[1].write_bytes(first)


def cut_short(files):
    os.truncate(files[0], 100)


@pytest.mark.parametrize("damage", [flip_a_bit, swap_two, cut_short])
def test_a_damaged_file_is_a_miss_and_is_written_anew(tiny, folder, damage):
    damage(entry_files(folder))
    results = serve(tiny(), folder, tiny().prompts(100), failures=1)
    assert cached(results)[0] < 96
    assert_equal_to_reference(tiny(), results)
    assert cached(serve(tiny(), folder, tiny().prompts(100))) == [96]


def test_a_read_that_never_ends_costs_only_hits(tiny, folder):
    stuck = entry_files(folder)[0]
    stuck.unlink()
    os.mkfifo(stuck)  # opening it blocks
    results = serve(tiny(), folder, tiny().prompts(100) * 2, failures=1, max_num_seqs=1)
    assert sorted(cached(results)) == [0, 96]
    assert_equal_to_reference(tiny(), results)


def test_the_size_limit_holds_also_for_earlier_files_and_spares_strangers(tiny, folder):
    stranger = entry_files(folder)[0].with_name("notes.txt")
    stranger.write_text("mine")
    prompts = tiny().prompts(100, seed=1)
    limit = {"max_bytes": 8 * 8192}  # a file takes two blocks of the disk
    serve(tiny(), folder, prompts, limit)
    assert len(entry_files(folder)) == 8 + 1 and stranger.exists()
    assert cached(serve(tiny(), folder, prompts, limit)) == [96]


def test_a_folder_that_cannot_be_made_is_refused(tiny, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Refusal, match=r"disk tier cannot use .*file/dist-engine"):
        start(tiny(), **on_disk(tmp_path / "file"))


def test_a_file_from_the_hub_has_its_copys_digest_without_being_read(tmp_path):
    wanted = hashlib.sha256(b"weights").hexdigest()
    (tmp_path / "copy").write_bytes(b"weights")
    (tmp_path / "blobs").mkdir()
    (tmp_path / "blobs" / wanted).touch()
    (tmp_path / "linked").symlink_to(tmp_path / "blobs" / wanted)
    assert file_digest(tmp_path / "copy") == file_digest(tmp_path / "linked") == wanted
