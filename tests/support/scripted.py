"""Checkpoints that follow a script, such as: think, call a tool, and once its result is there, answer."""

import json
from itertools import pairwise

import torch

from tests.support.checkpoints import save_tiny

FLAGS = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3")
THOUGHT, PREFACE, ARGUMENTS, ANSWER = "Need data.", "Checking.", '{"city": "Oslo", "days": 1.10}', "It is sunny."

# A token is followed by the next in its script. Any other token starts the first script.
_CALL = ["<tool_call>", '\n{"name":▁"weather",▁', '"arguments":▁{"city":▁"Os', 'lo",▁"days":▁1.10}}\n', "</tool_call>"]
_SCRIPTS = [
    ["<think>", "Need", "▁data.", "</think>", "Checking.", *_CALL, "</s>"],
    ["<answer>", "▁It", "▁is", "▁sunny.", "</s>"],
    ["<0x80>", "▁It"],  # the last byte of 😀
    ["<hurry>", "<think>Quick.", "<tool_call>"],
]
_CONVERSATION = """\
{% for tool in tools or [] %}<|function|>{{ tool.function | tojson }}
{% endfor %}
{% for m in messages if m.role in ("system", "user", "assistant", "tool") %}
<|{{ m.role }}|>{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content or "" }}
{%- for call in m.tool_calls or [] %}[{{ call.function.name }} {{ call.function.arguments | tojson }}]{% endfor %};
{%- endfor %}
{% if add_generation_prompt %}<|assistant|>
"""
# The template picks the script by the prompt's last token.
_CHOICE_OF_SCRIPT = """\
{%- if messages[-1].role == "tool" %}<answer>
{%- elif messages[-1].content == "Hurry" %}<hurry>
{%- elif enable_thinking is false %}<think></think>{% endif %}
{% endif %}"""


def save_scripted(path):
    tokenizer = _tokenizer(_SCRIPTS)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.add_special_tokens(["<tool_call>", "</tool_call>", "<answer>", "<hurry>"])
    return _save(path, tokenizer, _SCRIPTS, _CONVERSATION + _CHOICE_OF_SCRIPT, context=4096)


def call_of(name, **arguments):
    """A call in the format that FLAGS name."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def save_responder(path, replies, context=4096, characters_per_token=1):
    """A model that gives the reply of the first cue that the last message holds, system messages aside.

    `replies` maps each cue to its reply. A larger `characters_per_token` makes long prompts quick to compute.
    """
    from tokenizers import Regex, normalizers

    scripts = [["<no cue>", "No▁cue.", "</s>"]]
    choice = '{%- set heard = (messages | rejectattr("role", "eq", "system") | list or messages)[-1].content or "" %}'
    choice += "{%- if false %}"
    for index, (cue, reply) in enumerate(replies.items()):
        words = reply.replace(" ", "▁")
        middle = len(words) // 2
        scripts.append([f"<cue {index}>", words[:middle], words[middle:], "</s>"])
        choice += f"{{%- elif {json.dumps(cue)} in heard %}}<cue {index}>"
    choice += "{%- else %}<no cue>{% endif %}{% endif %}"
    tokenizer = _tokenizer(scripts)
    tokenizer.add_special_tokens([script[0] for script in scripts])
    if characters_per_token > 1:
        tokenizer.normalizer = normalizers.Replace(Regex(rf"[\s\S]{{1,{characters_per_token}}}"), "x")
    return _save(path, tokenizer, scripts, _CONVERSATION + choice, context)


def _tokenizer(scripts):
    """As SentencePiece models have it: byte fallback, and a decoder that drops the text's first space."""
    from tokenizers import Tokenizer, decoders, models, normalizers

    scripted = [word for script in scripts for word in script]
    words = dict.fromkeys([*(f"<0x{byte:02X}>" for byte in range(256)), "</s>", "▁", *scripted])
    tokenizer = Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def _save(path, tokenizer, scripts, template, context):
    """A one-hot embedding, layers that add nothing, and a head that maps each token to the next."""
    from transformers import PreTrainedTokenizerFast

    ids = tokenizer.get_vocab()
    pairs = dict.fromkeys(pair for script in scripts for pair in pairwise(script))
    assert len(dict(pairs.keys())) == len(pairs), "a word has two successors"
    model = save_tiny(path, "llama", vocab_size=len(ids), max_position_embeddings=context).model
    for name, tensor in model.state_dict().items():
        tensor.fill_("norm" in name)
    embedding, head = model.model.embed_tokens.weight.data, model.lm_head.weight.data
    embedding[:, 0] = head[ids[scripts[0][0]], 0] = 9
    for axis, (word, following) in enumerate(pairs, start=1):
        embedding[ids[word]] = torch.eye(embedding.shape[1])[axis]
        head[ids[following], axis] = 9
    model.save_pretrained(path)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>", chat_template=template).save_pretrained(path)
    return path
