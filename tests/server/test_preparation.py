"""A helper process has a pickled copy of the tokenizer, which must give the tokens that the original does."""

import asyncio
import json
import shutil
from contextlib import closing
from importlib.resources import files

import pytest

from dist_engine.config.engine import resolve
from dist_engine.config.server import ApiSettings
from dist_engine.config.settings import Settings
from dist_engine.engine.input_processor import InputProcessor
from dist_engine.server.handlers import Handlers
from dist_engine.server.plain import MAX_PLAIN_BYTES
from dist_engine.server.preparation import Preparer

OWN_CLASS = """
from transformers import PreTrainedTokenizerFast

class OwnTokenizerFast(PreTrainedTokenizerFast):
    pass
"""


def change_config(folder, **changes):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def split_special_tokens(folder):
    change_config(folder, split_special_tokens=True)
    return {}


def own_class(folder):
    (folder / "own.py").write_text(OWN_CLASS)
    change_config(folder, tokenizer_class="OwnTokenizer", auto_map={"AutoTokenizer": [None, "own.OwnTokenizerFast"]})
    return {"trust_remote_code": True}


def tekken(folder):
    pytest.importorskip("mistral_common")
    saved = json.loads((files("mistral_common") / "data/tekken_240911.json").read_text())
    saved["vocab"] = saved["vocab"][:3000]
    saved["config"] |= {"num_vocab_tokens": 3000, "default_vocab_size": 4000}
    (folder / "tekken.json").write_text(json.dumps(saved))
    return {"tokenizer_mode": "mistral"}


@pytest.mark.parametrize("variant", [split_special_tokens, own_class, tekken])
def test_a_helper_tokenizes_as_transformers_does_even_after_the_files_are_gone(tiny, tmp_path, variant):
    folder = shutil.copytree(tiny().path, tmp_path / "model")
    input_processor = InputProcessor(resolve(Settings.of({"model": folder, **variant(folder)}), "cpu"))
    text = "Hello <end> [INST] 西安 " * (MAX_PLAIN_BYTES // 16)
    wanted = input_processor.tokenizer.pretrained.encode(text)
    shutil.rmtree(folder)
    with closing(Preparer(Handlers(input_processor, ApiSettings()))) as preparer:
        reply = asyncio.run(preparer.prepare(Handlers.tokenize, bytearray(json.dumps({"prompt": text}).encode())))
    assert json.loads(reply)["tokens"] == wanted
