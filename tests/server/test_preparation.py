"""A helper process has a pickled copy of the tokenizer, which must give the same tokens and share the cache."""

import asyncio
import json
import shutil
from contextlib import closing
from importlib.resources import files

import psutil
import pytest

from dist_engine.config.engine import resolve
from dist_engine.config.server import ApiSettings
from dist_engine.config.settings import Settings
from dist_engine.engine.input_processor import InputProcessor
from dist_engine.server.handlers import Caller, Handlers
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


def conversation(num_messages):
    roles = ("user", "assistant")
    return [{"role": roles[index % 2], "content": f"Line {index} says so. " * 5} for index in range(num_messages)]


def as_text(messages):
    return "\n".join(message["content"] for message in messages)


BODIES = {
    Handlers.chat: lambda messages: {"messages": messages},
    Handlers.responses: lambda messages: {"input": messages},
    Handlers.messages: lambda messages: {"model": "m", "messages": messages, "max_tokens": 1},
    Handlers.count_tokens: lambda messages: {"model": "m", "messages": messages},
    Handlers.completion: lambda messages: {"prompt": as_text(messages)},
}


class Turns:
    """Prepares a conversation's turns, and sees what their processes add to the front process's store."""

    def __init__(self, model):
        settings = Settings.of({"model": model.path, "hf_overrides": {"max_position_embeddings": 1 << 17}})
        input_processor = InputProcessor(resolve(settings, "cpu"))
        self._pretrained = input_processor.tokenizer.pretrained
        self._store = input_processor.tokenizer.segment_cache.store
        self.preparer = Preparer(Handlers(input_processor, ApiSettings(served_model_name=("m",))))

    def stored_share(self, handler, num_messages, key=b"", **fields):
        """Check a turn's ids against transformers', and return the share of them that it had to store."""
        messages = conversation(num_messages)
        body = bytearray(json.dumps(BODIES[handler](messages) | fields).encode())
        before = self._store._next_position()
        reply = asyncio.run(self.preparer.prepare(handler, body, Caller(key)))
        if handler is Handlers.completion:
            wanted = self._pretrained.encode(as_text(messages))
        else:
            wanted = self._pretrained.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        if handler is Handlers.count_tokens:
            assert json.loads(reply) == {"input_tokens": len(wanted)}
        else:
            assert reply.requests[0].packed_prompt.token_ids().tolist() == wanted
        return (self._store._next_position() - before) / (4 * len(wanted))


@pytest.fixture(scope="module")
def turns(tiny):
    turns = Turns(tiny())
    with closing(turns.preparer):
        yield turns


@pytest.mark.parametrize("handler", BODIES, ids=lambda handler: handler.__name__)
def test_a_turn_finds_its_history_only_under_the_same_key_and_salt(turns, handler):
    key = handler.__name__.encode()
    assert turns.stored_share(handler, 501, key) > 0.9
    assert turns.stored_share(handler, 511, key) < 0.1
    assert turns.stored_share(handler, 511, key + b" of another") > 0.9
    assert turns.stored_share(handler, 511, key, cache_salt="salt") > 0.9
    assert turns.stored_share(handler, 521, key, cache_salt="salt") < 0.1


def test_a_history_passes_from_the_threads_to_a_helper_and_outlives_that(turns):
    assert len(as_text(conversation(301))) < MAX_PLAIN_BYTES < len(as_text(conversation(371)))
    assert turns.stored_share(Handlers.completion, 301) > 0.8
    assert turns.stored_share(Handlers.completion, 371) < 0.3
    for helper in list(turns.preparer._quick._idle):
        psutil.Process(helper._popen.pid).kill()
    assert turns.stored_share(Handlers.completion, 391) < 0.2
