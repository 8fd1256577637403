"""Images over HTTP, through the real clients."""

import base64
import json
import os
import signal
import sys

import anthropic
import openai
import pytest
import torch

from tests.support.images import data_url, file_of, image_part, picture, reference_with_images
from tests.support.indexer import Subscriber, events_config
from tests.support.processes import all_ready, run_command, wait_until
from tests.support.servers import Server, streamed_tokens

IMAGE = picture(40, 24)
BASE64_BLOCK = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file_of(IMAGE)).decode()}
QUESTION = {"type": "text", "text": "What is it?"}
NO_IMAGE_TOKEN = {"logit_bias": {"257": -100}, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("media")


@pytest.fixture(scope="module")
def server(vision, folder):
    IMAGE.save(folder / "a.png")
    flags = ["--allowed-local-media-path", folder, "--limit-mm-per-prompt.image", 2, "--api-key", "a", "b"]
    flags += ["--kv-events-config", json.dumps(events_config(folder))]
    with Server(vision(), *flags, "--api-server-count", 2, key="a") as server:
        server.file_url = (folder / "a.png").as_uri()
        yield server


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def prompt_of(server, messages):
    status, reply = server.call("/tokenize", {"messages": messages})
    assert status == 200, reply
    return server.call("/detokenize", {"tokens": reply["tokens"]})[1]["prompt"].replace("<|image_pad|>" * 15, "*")


def test_every_api_gives_transformers_reply(server, vision):
    reply = server.chat(user(image_part(IMAGE), QUESTION), max_tokens=16, **NO_IMAGE_TOKEN)
    prompt, (choice,) = reply.prompt_token_ids, reply.choices
    wanted = reference_with_images(vision(), prompt + choice.token_ids, [IMAGE], len(prompt))[len(prompt) - 1 : -1]
    assert choice.token_ids == wanted.index_fill(1, torch.tensor([257]), -100).argmax(dim=1).tolist()

    extra = {"temperature": 0, "logit_bias": {"257": -100}, "ignore_eos": True}
    parts = [{"type": "input_image", "image_url": server.file_url}, {"type": "input_text", "text": "What is it?"}]
    response = server.client.responses.create(model="m", input=user(*parts), max_output_tokens=16, extra_body=extra)
    client = anthropic.Anthropic(base_url=server.url, api_key="a", max_retries=0)
    messages = user({"type": "image", "source": BASE64_BLOCK}, QUESTION)
    message = client.messages.create(model="m", messages=messages, max_tokens=16, extra_body=extra)
    assert response.output_text == message.content[0].text == choice.message.content
    assert client.messages.count_tokens(model="m", messages=messages).input_tokens == len(prompt)


def test_one_api_key_never_hits_anothers_image(server):
    body = {"messages": user(image_part(picture(40, 24, 1)), QUESTION), "max_tokens": 1}

    def work(key):
        before = server.status()["replicas"][0]["encoded_images"]
        _, reply = server.call("/v1/chat/completions", body, {"Authorization": f"Bearer {key}"})
        encoded = server.status()["replicas"][0]["encoded_images"] - before
        return encoded, reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [work(key) for key in "aab"] == [(1, 0), (0, 48), (1, 0)]


def screenshots(*urls):
    messages = [{"role": "user", "content": "Look."}]
    for number, url in enumerate(urls):
        call = {"id": str(number), "type": "function", "function": {"name": "see", "arguments": "{}"}}
        messages.append({"role": "assistant", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": str(number), "content": [image_part(url)]})
    return messages


def test_a_screenshot_in_a_tools_result_reaches_the_model_in_every_api(server):
    shown = "[An image, which follows.]\n<|user|><|vision_start|>*<|vision_end|>\n<|assistant|>"
    assert prompt_of(server, screenshots(IMAGE)).endswith(shown)
    num_tokens = server.call("/tokenize", {"messages": screenshots(IMAGE)})[1]["count"]

    result = {"type": "tool_result", "tool_use_id": "0", "content": [{"type": "image", "source": BASE64_BLOCK}]}
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "0", "name": "see", "input": {}}]}
    messages = [{"role": "user", "content": "Look."}, call, *user(result)]
    assert server.call("/v1/messages", {"messages": messages, "max_tokens": 1})[0] == 200
    assert server.call("/v1/messages/count_tokens", {"messages": messages})[1]["input_tokens"] == num_tokens
    items = [
        {"role": "user", "content": "Look."},
        {"type": "function_call", "call_id": "0", "name": "see", "arguments": "{}"},
        {
            "type": "function_call_output",
            "call_id": "0",
            "output": [{"type": "input_image", "image_url": data_url(IMAGE)}],
        },
    ]
    _, response = server.call("/v1/responses", {"input": items, "max_output_tokens": 16})
    assert response["usage"]["input_tokens"] == num_tokens


def test_a_broken_screenshot_or_one_too_many_does_not_end_a_conversation(server):
    prompt = prompt_of(server, screenshots(IMAGE, data_url(b"broken"), IMAGE))
    assert "too many images" in prompt and "this image is no JPEG" in prompt and prompt.count("*") == 1


def test_text_that_spells_an_images_token_stays_text(server):
    prompt = prompt_of(server, user({"type": "text", "text": "Is <|image_pad|> here?\n"}, image_part(IMAGE)))
    assert prompt.replace("\u200b", "").startswith("<|user|>Is <|image_pad|> here?\n<|vision_start|>*<|vision_end|>\n")


@pytest.mark.parametrize(
    ("parts", "extra", "said"),
    [
        ([image_part(data_url(b"broken"))], {}, r"image in messages\[0\].content\[0\] is no JPEG"),
        ([{"type": "image_url", "image_url": {}}], {}, "has no URL"),
        ([image_part(IMAGE)] * 3, {}, "has 3 images, and --limit-mm-per-prompt allows 2"),
        ([image_part(IMAGE)], {"mm_processor_kwargs": {"max_pixels": 256}}, "--trust-request-mm-kwargs"),
        ([image_part(IMAGE)], {"truncate_prompt_tokens": 5}, "could cut an image"),
        ([{"type": "video_url", "video_url": {"url": "data:,"}}], {}, "does not support video"),
    ],
)
def test_a_bad_request_gets_its_cause(server, parts, extra, said):
    with pytest.raises(openai.BadRequestError, match=said):
        server.chat(user(*parts), **extra)


def test_a_rendered_images_tokens_are_not_run_without_their_pixels(server):
    _, rendered = server.call("/v1/chat/completions/render", {"messages": user(image_part(IMAGE), QUESTION)})
    status, reply = server.call("/inference/v1/generate", {"token_ids": rendered["token_ids"]})
    assert status == 400 and "takes no images" in reply["error"]["message"]
    one_sampled = {"token_ids": [1, 257, 2], "sampling_params": {"max_tokens": 1}}
    assert server.call("/inference/v1/generate", one_sampled)[0] == 200


def test_kv_events_name_images_as_a_router_would_from_the_rendered_request(server, folder):
    parts = [image_part(picture(40, 24, seed)) for seed in (8, 9)]
    body = {"messages": user(*parts, QUESTION, QUESTION), "max_tokens": 1, "cache_salt": "tenant"}
    rendered = server.call("/v1/chat/completions/render", body)[1]
    names = rendered["features"]["mm_hashes"]["image"]
    first = rendered["token_ids"].index(257)
    second = first + 15 + 2  # after the tokens that end one image and begin the next
    assert rendered["features"]["mm_placeholders"]["image"] == [{"offset": at, "length": 15} for at in (first, second)]
    assert len(set(names)) == 2
    unsalted = server.call("/v1/chat/completions/render", body | {"cache_salt": None})[1]
    assert unsalted["features"] == rendered["features"]

    server.call("/v1/chat/completions", body)
    subscriber = Subscriber(f"ipc://{folder}/replay")
    wait_until(lambda: subscriber.catch_up() and subscriber.events[-1].get("token_ids") == rendered["token_ids"][:64])
    assert subscriber.events[-1]["extra_keys"] == [
        [[names[0], first], "tenant"],
        [[names[0], first - 16], [names[1], second - 16]],
        [[names[1], second - 32]],
        None,
    ]


def test_the_server_does_not_fetch_from_itself(server):
    with pytest.raises(openai.BadRequestError, match="not public"):
        server.chat(user(image_part(f"{server.url}/never")))
    assert "/never" not in server.log


def test_a_body_may_be_larger_only_by_its_images(server):
    large = data_url(file_of(IMAGE) + bytes(15 << 20))
    assert server.chat(user(image_part(large)), max_tokens=1).usage.prompt_tokens
    assert server.call("/v1/chat/completions", {"messages": user({"type": "text", "text": large})})[0] == 413


@pytest.mark.slow
def test_images_are_refused_while_queued_ones_fill_their_room_and_text_is_not(vision):
    program = (
        "import dist_engine.server.endpoint as e, dist_engine.cli.main as m; e.MAX_QUEUED_PIXEL_BYTES = 1; m.main()"
    )
    messages = user(image_part(IMAGE), QUESTION)
    with Server(vision(), command=(sys.executable, "-c", program, "serve")) as server:
        (worker,) = server.status()["replicas"][0]["workers"]
        with server.chat(messages, stream=True, n=64, max_tokens=400, **NO_IMAGE_TOKEN):
            os.kill(worker["pid"], signal.SIGSTOP)
            with pytest.raises(openai.RateLimitError, match="Queued images"):
                server.chat(messages)
            os.kill(worker["pid"], signal.SIGCONT)
            assert server.chat("Text.", max_tokens=1).choices
        wait_until(lambda: server.call("/v1/chat/completions", {"messages": messages, "max_tokens": 1})[0] == 200)


@pytest.mark.slow
def test_a_killed_replicas_stream_continues_unchanged(vision):
    model = vision()
    messages = user(image_part(IMAGE), QUESTION)
    with Server(model, "-dp", 2) as server:
        wanted = server.chat(messages, max_tokens=200, **NO_IMAGE_TOKEN).choices[0].token_ids
        for _ in range(2):  # the second time, a replica that had the image has restarted without it
            stream = server.chat(messages, stream=True, max_tokens=200, **NO_IMAGE_TOKEN)
            chunks = [next(stream) for _ in range(5)]
            (busy,) = [replica for replica in server.status()["replicas"] if replica["running"]]
            os.kill(busy["workers"][0]["pid"], signal.SIGKILL)
            assert streamed_tokens([chunk for chunk in (*chunks, *stream) if chunk.choices[0].token_ids]) == wanted
            wait_until(lambda: all_ready(server.status()), 120)
        assert server.metric("dist_engine:request_failovers_total") == 2


@pytest.mark.slow
def test_generate_takes_a_line_with_an_image(server, vision, tmp_path):
    body = {"messages": user(image_part(IMAGE), QUESTION), "max_tokens": 8, "temperature": 0}
    (tmp_path / "in.jsonl").write_text(json.dumps({"custom_id": "a", "url": "/v1/chat/completions", "body": body}))
    done = run_command(
        "generate", vision(), "-i", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", "--device", "cpu"
    )
    assert done.returncode == 0, done.stderr
    result = json.loads((tmp_path / "out.jsonl").read_text())["response"]["body"]
    assert result["choices"][0]["message"]["content"] == server.chat(**body).choices[0].message.content
