"""What start-up reads of a checkpoint's vision half, and what it spares a text model."""

import asyncio
import json
import shutil
import subprocess
import sys
from contextlib import closing

import psutil
import pytest
import torch
from transformers import AutoConfig

from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from dist_engine.errors import Refusal
from dist_engine.media.parts import ImagePart
from dist_engine.media.preparing import ImagePreparer
from dist_engine.media.reader import ImageReader
from dist_engine.models.loader import build_model, load_weights
from dist_engine.parallel.groups import Groups
from dist_engine.parallel.layout import ParallelRank
from dist_engine.worker.image_encoder import ImageEncoder
from tests.support.images import KINDS, picture


def loaded(path, dtype, **settings):
    config = resolve(Settings(model=str(path), dtype=dtype, **settings), "cpu")
    model = build_model(config, ParallelRank.of(config, 0), Groups(), torch.device("cpu"))
    load_weights(model, report=lambda fraction: None)
    return model


@pytest.mark.parametrize("family", KINDS)
@torch.inference_mode()
def test_a_tower_runs_in_bfloat16_and_at_the_size_that_a_gpu_profiles(vision, family):
    exact, model = (loaded(vision(family).path, dtype) for dtype in ("float32", "bfloat16"))
    ImageEncoder(model.tower, model.context).encode_largest()
    image = ImagePreparer(model.tower.vision).prepare(picture(50, 20), {}, b"").image
    embeddings = model.tower.encode(image)
    wanted = exact.tower.encode(image)
    assert embeddings.dtype == model.embed(torch.tensor([1])).hidden.dtype == torch.bfloat16
    assert (embeddings - wanted).norm() < 0.1 * wanted.norm()


@pytest.mark.parametrize("family", KINDS)
def test_a_config_may_leave_the_images_token_to_transformers_default(vision, family, tmp_path):
    path = shutil.copytree(vision(family).path, tmp_path / "model")
    saved = json.loads((path / "config.json").read_text())
    without = {key: value for key, value in saved.items() if not key.startswith("image_token_i")}
    (path / "config.json").write_text(json.dumps(without))
    spec = resolve(Settings(model=str(path)), "cpu").vision
    assert spec.image_token_id == AutoConfig.for_model(family).image_token_id


@pytest.mark.parametrize(
    ("family", "options", "said"),
    [
        ("gemma4", {"max_soft_tokens": 100}, "one of 70, 140"),
        ("glm5_next", {"min_image_tokens": "few"}, "a whole number"),
        ("qwen3_vl", {"size": {"longest_edge": 1024}}, "shortest_edge"),
    ],
)
def test_options_with_which_no_image_could_be_read_are_refused(vision, family, options, said):
    with pytest.raises(Refusal, match=said):
        resolve(Settings(model=str(vision(family).path), mm_processor_kwargs=options), "cpu")


def test_a_tower_that_does_not_load_is_refused_with_the_way_to_serve_text(vision, tmp_path):
    path = shutil.copytree(vision().path, tmp_path / "model")
    saved = json.loads((path / "config.json").read_text())
    saved["vision_config"]["depth"] += 1
    (path / "config.json").write_text(json.dumps(saved))
    with pytest.raises(Refusal, match="--language-model-only"):
        loaded(path, "float32")


@torch.inference_mode()
def test_overrides_reach_the_tower_as_an_edit_of_the_file_would(vision, tmp_path):
    path = shutil.copytree(vision().path, tmp_path / "model")
    saved = json.loads((path / "config.json").read_text())
    saved["vision_config"]["hidden_act"] = "relu"
    (path / "config.json").write_text(json.dumps(saved))
    overrides = {"vision_config": {"hidden_act": "relu"}, "image_token_id": 258}
    towers = [
        loaded(vision().path, "float32", hf_overrides=overrides),
        loaded(path, "float32"),
        loaded(vision().path, "float32"),
    ]
    image = ImagePreparer(towers[0].tower.vision).prepare(picture(50, 20), {}, b"").image
    overridden, edited, plain = (model.tower.encode(image) for model in towers)
    assert overridden.equal(edited) and not overridden.allclose(plain)
    assert towers[0].tower.vision.image_token_id == 258


def test_the_text_models_overrides_reach_what_it_does_with_images(vision):
    def spec(model, overrides):
        return resolve(Settings(model=str(model.path), hf_overrides=overrides), "cpu").vision

    linear = {"rope_type": "linear", "factor": 2.0}
    assert spec(vision(), {"rope_scaling": linear}).mrope_section == (4, 2, 2)
    assert spec(vision(), {"rope_scaling": linear | {"mrope_section": [2, 3, 3]}}).mrope_section == (2, 3, 3)
    assert spec(vision("gemma4"), {"use_bidirectional_attention": "vision"}).bidirectional == "windowed"


@pytest.mark.parametrize("family", [family for family in KINDS if not family.startswith("qwen3_5")])
def test_a_helper_gives_the_same_pixels_without_loading_torch(vision, family):
    config = resolve(Settings(model=str(vision(family).path)), "cpu")
    image = picture(50, 20)
    others = set(psutil.Process().children())
    with closing(ImageReader(config)) as reader:
        read = asyncio.run(reader.read({"marker": ImagePart(image, "image")}, options=None, salt=b""))
        (helper,) = set(psutil.Process().children()) - others
        assert not any("libtorch" in region.path for region in helper.memory_maps())
    assert read["marker"] == ImagePreparer(config.vision).prepare(image, {}, b"")


def test_a_text_requests_helper_does_not_import_the_http_client():
    code = "import sys, dist_engine.server.preparation; sys.exit('aiohttp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
