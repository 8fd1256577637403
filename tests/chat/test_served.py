"""Chats with a running engine, where the grammar, the parser and the model's configuration meet."""

import json

import openai
import pytest

from dist_engine import SamplingParams
from tests.support.chat import USER
from tests.support.checkpoints import save_tiny
from tests.support.engines import start
from tests.support.scripted import ANSWER, FLAGS, PREFACE, THOUGHT, save_scripted
from tests.support.servers import Server

# The script calls with "days": 1.10.
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo"]}, "days": {"enum": [2]}},
    "required": ["city", "days"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def create(tmp_path_factory):
    with (
        Server(save_scripted(tmp_path_factory.mktemp("scripted")), *FLAGS) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client,
    ):
        model = client.models.list().data[0].id

        def create(messages, strict, **fields):
            tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA, "strict": strict}}]
            reply = client.chat.completions.create(
                model=model, messages=messages, tools=tools, temperature=0, max_tokens=500, **fields
            )
            return reply.choices[0].message

        yield create


@pytest.mark.parametrize(("strict", "days"), [(True, 2), (False, 1.1)])
def test_a_strict_tool_holds_the_model_to_its_schema_after_free_text(create, strict, days):
    message = create(USER, strict)
    assert (message.reasoning, message.content) == (THOUGHT, PREFACE)
    assert json.loads(message.tool_calls[0].function.arguments) == {"city": "Oslo", "days": days}


def test_a_strict_call_in_reasoning_that_is_never_closed_follows_its_schema(create):
    message = create([{"role": "user", "content": "Hurry"}], strict=True)
    assert json.loads(message.tool_calls[0].function.arguments) == {"city": "Oslo", "days": 2}


def test_a_strict_tool_leaves_the_model_free_to_answer(create):
    calls = [{"id": "a", "type": "function", "function": {"name": "weather", "arguments": "{}"}}]
    loop = [{"role": "assistant", "tool_calls": calls}, {"role": "tool", "tool_call_id": "a", "content": "sun"}]
    message = create([*USER, *loop], strict=True)
    assert (message.content, message.tool_calls) == (ANSWER, None)


def test_a_strict_tool_works_with_a_thinking_budget(create):
    message = create(USER, strict=True, extra_body={"thinking_token_budget": 1})
    assert len(message.reasoning or "") < len(THOUGHT)
    assert json.loads(message.tool_calls[0].function.arguments) == {"city": "Oslo", "days": 2}


def test_deepseek_v32_chats_with_no_tokenizer_mode(tmp_path):
    model = save_tiny(tmp_path, "deepseek_v32")
    (tmp_path / "chat_template.jinja").unlink()
    with start(model) as llm:
        (result,) = llm.chat(USER, SamplingParams(max_tokens=1), use_tqdm=False)
    assert result.prompt == "<｜begin▁of▁sentence｜><｜User｜>Hi<｜Assistant｜></think>"
