"""A vision-language checkpoint, served as its text model."""

import pytest

from tests.support.servers import Server


@pytest.mark.slow
def test_text_is_served_and_an_image_is_refused_with_the_reason(tiny):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    with Server(tiny("qwen3_vl"), "--language-model-only", "--limit-mm-per-prompt", '{"image": 0}') as server:
        status, body = server.call("/v1/chat/completions", {"messages": [{"role": "user", "content": [image]}]})
        assert server.chat("Hi", max_tokens=2).usage.completion_tokens == 2
        assert "Qwen3VLForConditionalGeneration serves text only" in server.log
    assert status == 400 and "does not support images" in body["error"]["message"]
