"""Published weights, with their own template and processor."""

import base64

import anthropic
import pytest
import torch
from PIL import Image, ImageDraw

from tests.support.images import file_of, image_part
from tests.support.servers import Server

pytestmark = pytest.mark.slow
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIZE = {"longest_edge": 1024}  # two tiles and the whole, where the default would make 9 of this image
QUESTION = "What shape is this?"


def transformers_reply(image):
    from transformers import AutoModelForImageTextToText, AutoTokenizer
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
    from transformers.models.idefics3.processing_idefics3 import Idefics3Processor

    tokenizer = AutoTokenizer.from_pretrained(SMOLVLM)
    processor = Idefics3Processor(Idefics3ImageProcessorPil.from_pretrained(SMOLVLM, size=SIZE), tokenizer, 64)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    inputs = processor(text=text, images=[image], return_tensors="pt")
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    tokens = model.generate(**inputs, max_new_tokens=10, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(tokens, skip_special_tokens=True)


def test_smolvlm_gives_transformers_greedy_text_through_both_clients():
    image = Image.new("RGB", (600, 280), "white")
    ImageDraw.Draw(image).ellipse((200, 40, 400, 240), fill="red")
    wanted = transformers_reply(image)
    assert "circle" in wanted.lower()
    question = {"type": "text", "text": QUESTION}
    with Server(SMOLVLM, "--mm-processor-kwargs.size.longest_edge", SIZE["longest_edge"]) as server:
        reply = server.chat([{"role": "user", "content": [image_part(image), question]}], max_tokens=10)
        source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file_of(image)).decode()}
        message = anthropic.Anthropic(base_url=server.url, api_key="none").messages.create(
            model="m",
            messages=[{"role": "user", "content": [{"type": "image", "source": source}, question]}],
            max_tokens=10,
            extra_body={"temperature": 0},
        )
    assert reply.choices[0].message.content == message.content[0].text == wanted
