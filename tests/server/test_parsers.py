import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dist_engine.engine.choice import StopStrings
from dist_engine.server.reasoning import ReasoningSplitter, expected_thought
from dist_engine.server.tools import READERS
from tests.support.checkpoints import END, save_tiny
from tests.support.servers import Server

CALL = '{"name": "f", "arguments": {"a": "</tool_call>西"}}'
MEANT = ("f", {"a": "</tool_call>西"})
LLAMA = '{"name": "f", "parameters": {"a": "</tool_call>西"}}'


def fed(parser, pieces):
    return list(zip(*(parser.feed(piece, n == len(pieces) - 1) for n, piece in enumerate(pieces)), strict=True))


def read(name, pieces):
    texts, calls = fed(READERS[name](), pieces)
    return "".join(texts), [
        (x["function"]["name"], json.loads(x["function"]["arguments"])) for some in calls for x in some
    ]


def split(parser, prompt, pieces):
    return tuple(map("".join, fed(ReasoningSplitter(expected_thought(parser, prompt)), pieces)))


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        (
            "hermes",
            f"Let me see.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>\n",
            "Let me see.",
            2,
        ),
        ("hermes", f"<tool_call>{CALL}", "", 1),
        ("hermes", "a <tool_call>{broken}</tool_call> b", None, 0),
        ("hermes", "1 <tool 2 ", None, 0),
        ("llama3_json", f"<|python_tag|>{LLAMA}; {LLAMA}", "", 2),
        ("llama3_json", '{"answer": 4}', None, 0),
        ("llama3_json", f"Call {LLAMA}", None, 0),
    ],
)
def test_tool_calls_are_found_and_other_text_is_kept(name, text, content, calls):
    assert read(name, [text]) == read(name, list(text)) == (text if content is None else content, [MEANT] * calls)


@pytest.mark.parametrize(
    ("parser", "prompt", "text", "wanted"),
    [
        ("qwen3", "", "\n<think>a</think>b</think>", ("a", "b</think>")),
        ("qwen3", "<think>\n", "a</think>b", ("a", "b")),
        ("qwen3", "", "<thin", ("", "<thin")),
        ("qwen3", "", "<think>cut </th", ("cut </th", "")),
        ("deepseek_r1", "", "a</think>b", ("a", "b")),
        ("deepseek_v3", "", "a", ("", "a")),
    ],
)
def test_reasoning_is_split_from_content(parser, prompt, text, wanted):
    assert split(parser, prompt, [text]) == split(parser, prompt, list(text)) == wanted


FRAGMENTS = [
    "<tool_call>",
    "</tool_call>",
    CALL,
    LLAMA,
    " ",
    "\n",
    "a",
    "<",
    "{",
    "<think>",
    "</think>",
    "<|python_tag|>",
]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join), st.sets(st.integers(0, 150)))
def test_no_result_depends_on_where_the_text_is_cut(text, cuts):
    pieces = [text[start:stop] for start, stop in zip([0, *sorted(cuts)], [*sorted(cuts), None], strict=True)]
    for name in READERS:
        assert read(name, pieces) == read(name, [text])
    assert split("qwen3", "", pieces) == split("qwen3", "", [text])


@given(
    st.lists(st.text("ab", max_size=4), min_size=1),
    st.lists(st.text("ab", min_size=1, max_size=5), min_size=1, max_size=3),
)
def test_stop_strings_cut_where_the_first_ends_even_inside_a_token(pieces, stops):
    whole, finder, seen = "".join(pieces), StopStrings(stops, include=True), ""
    for n, piece in enumerate(pieces):
        seen += finder.feed(piece, n == len(pieces) - 1) if finder.found is None else ""
    assert seen == next((whole[:n] for n in range(len(whole) + 1) if whole[:n].endswith(tuple(stops))), whole)


def save_reciter(path, script):
    """A model that answers any prompt with the script: each token's embedding names the next."""
    from transformers import AutoTokenizer

    model, tokenizer = save_tiny(path, "llama").model, AutoTokenizer.from_pretrained(path)
    tokenizer.add_tokens([word for word in script if "tool_call>" not in word[:12]])
    tokenizer.add_tokens([word for word in script if "tool_call>" in word[:12]], special_tokens=True)
    tokenizer.chat_template += "{% if enable_thinking is false %}<think></think>{% endif %}"
    ids, embedding = [*tokenizer.convert_tokens_to_ids(script), END], model.model.embed_tokens.weight.data
    for name, tensor in model.state_dict().items():
        tensor.fill_("norm" in name)
    embedding[:, 0] = 1
    embedding[ids] = torch.eye(48)[1 : len(ids) + 1]
    model.lm_head.weight.data[ids] = torch.eye(48)[: len(ids)] * 9
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)


def test_a_server_splits_reasoning_content_and_calls_alike_streamed_and_not(tmp_path):
    save_reciter(
        tmp_path,
        ["<think>", "Hmm.", "</think>", "Sure.", "<tool_call>", CALL[:20], CALL[20:-4] + '"}}', "</tool_call>"],
    )
    tools = [{"type": "function", "function": {"name": "f"}}]
    with Server(
        tmp_path, "--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3"
    ) as server:
        (choice,) = server.chat(tools=tools).choices
        with server.client.chat.completions.stream(
            model="m", messages=[{"role": "user", "content": "Hi"}], tools=tools, temperature=0
        ) as stream:
            (streamed,) = stream.get_final_completion().choices
        for each in (choice, streamed):
            (call,), message = each.message.tool_calls, each.message
            assert (message.reasoning, message.content, each.finish_reason) == ("Hmm.", "Sure.", "tool_calls")
            assert (call.function.name, json.loads(call.function.arguments)) == ("f", {"a": "</tool_call>"})
        answered = [{"role": "user", "content": "Hi"}, choice.message.model_dump()]
        answered.append({"role": "tool", "tool_call_id": call.id, "content": "done"})
        assert server.chat(answered, tools=tools, tool_choice="none").choices[0].message.tool_calls is None
        constrained = server.chat(structured_outputs={"choice": ["yes"]}).choices[0].message
        assert (constrained.reasoning, constrained.content.strip()) == ("Hmm.", "yes")
        direct = server.chat(chat_template_kwargs={"enable_thinking": False}).choices[0].message
        assert direct.reasoning is None and direct.content.startswith("Sure.")
