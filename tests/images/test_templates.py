"""Published templates, from the folder that CHAT_TEMPLATE_DIR names, write an image as they would for transformers."""

import os
from pathlib import Path

import pytest
from transformers import PreTrainedTokenizerFast

from dist_engine.chat.model import ChatModel
from dist_engine.chat.prompt.images import ImageTokens
from dist_engine.chat.request import ChatRequest
from dist_engine.errors import InvalidRequest
from dist_engine.media.parts import take_images
from tests.support.checkpoints import CHAT_TEMPLATE

IMAGE = {"type": "image", "image": "data:,"}
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [IMAGE, IMAGE, {"type": "text", "text": "\nWhich is larger?\n"}]},
    {"role": "assistant", "content": "The first."},
    {"role": "user", "content": [{"type": "text", "text": "And "}, IMAGE, {"type": "text", "text": "?"}]},
]


def rendered(tokenizer, template, placeholder):
    messages, parts = take_images(MESSAGES, "messages")
    chat = ChatModel(tokenizer, template, image_tokens=ImageTokens(placeholder, placeholder))
    prompt = chat.render(ChatRequest(messages=messages))
    assert sorted(parts, key=prompt.index) == list(parts)
    for marker in parts:
        prompt = prompt.replace(marker, placeholder)
    return prompt


@pytest.mark.skipif("CHAT_TEMPLATE_DIR" not in os.environ, reason="needs published templates in CHAT_TEMPLATE_DIR")
@pytest.mark.parametrize(("name", "placeholder"), [("qwen3_6", "<|image_pad|>"), ("gemma3", "<start_of_image>")])
def test_a_published_template_gives_the_prompt_that_transformers_does(tiny, name, placeholder):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(tiny().path)
    template = Path(os.environ["CHAT_TEMPLATE_DIR"], f"{name}.jinja").read_text()
    wanted = tokenizer.apply_chat_template(MESSAGES, chat_template=template, add_generation_prompt=True, tokenize=False)
    assert rendered(tokenizer, template, placeholder) == wanted


def test_a_template_that_knows_no_images_is_named_as_the_cause(tiny):
    with pytest.raises(InvalidRequest, match="chat template.*0 times for 3 images"):
        rendered(PreTrainedTokenizerFast.from_pretrained(tiny().path), CHAT_TEMPLATE, "<image>")
