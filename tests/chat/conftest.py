import os
from functools import cache
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from dist_engine.chat.model import ChatModel
from tests.support.checkpoints import CHAT_TEMPLATE


def pytest_generate_tests(metafunc):
    """A test that takes `published` runs on each template in the folder that CHAT_TEMPLATE_DIR names."""
    if "published" in metafunc.fixturenames:
        folder = os.environ.get("CHAT_TEMPLATE_DIR")
        files = sorted(Path(folder).glob("*.jinja")) if folder else []
        metafunc.parametrize("published", [pytest.param(file.read_text(), id=file.stem) for file in files])


@pytest.fixture(scope="session")
def byte_tokenizer():
    """Makes a tokenizer with a token for each byte, and these special tokens."""
    from transformers import PreTrainedTokenizerFast

    @cache
    def make(*special):
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens(["</s>", "<s>", *special])
        return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>", bos_token="<s>")

    return make


@pytest.fixture(scope="session")
def chat_model(byte_tokenizer):
    @cache
    def make(template=CHAT_TEMPLATE, special=(), mode="auto"):
        return ChatModel(byte_tokenizer(*special), template, mode)

    return make
