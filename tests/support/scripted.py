"""A checkpoint that follows a script: it thinks and calls a tool, and once it has the result, it answers."""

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
# The template picks the script by the prompt's last token.
_TEMPLATE = """\
{% for tool in tools or [] %}<|function|>{{ tool.function | tojson }}
{% endfor %}
{% for m in messages if m.role in ("system", "user", "assistant", "tool") %}
<|{{ m.role }}|>{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content or "" }}
{%- for call in m.tool_calls or [] %}[{{ call.function.name }} {{ call.function.arguments | tojson }}]{% endfor %};
{%- endfor %}
{% if add_generation_prompt %}<|assistant|>
{%- if messages[-1].role == "tool" %}<answer>
{%- elif messages[-1].content == "Hurry" %}<hurry>
{%- elif enable_thinking is false %}<think></think>{% endif %}
{% endif %}"""


def save_scripted(path):
    """A one-hot embedding, layers that add nothing, and a head that maps each token to the next."""
    from tokenizers import Tokenizer, decoders, models, normalizers
    from transformers import PreTrainedTokenizerFast

    scripted = list(dict.fromkeys(word for script in _SCRIPTS for word in script))
    words = dict.fromkeys([*(f"<0x{byte:02X}>" for byte in range(256)), "</s>", "▁", *scripted])
    ids = {word: n for n, word in enumerate(words)}
    # As SentencePiece models have it: byte fallback, and a decoder that drops the text's first space.
    tokenizer = Tokenizer(models.BPE(ids, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.add_special_tokens(["<tool_call>", "</tool_call>", "<answer>", "<hurry>"])

    model = save_tiny(path, "llama", vocab_size=len(ids), max_position_embeddings=4096).model
    for name, tensor in model.state_dict().items():
        tensor.fill_("norm" in name)
    embedding, head = model.model.embed_tokens.weight.data, model.lm_head.weight.data
    embedding[:, 0] = head[ids["<think>"], 0] = 9
    for axis, (word, following) in enumerate((pair for script in _SCRIPTS for pair in pairwise(script)), start=1):
        embedding[ids[word]] = torch.eye(embedding.shape[1])[axis]
        head[ids[following], axis] = 9
    model.save_pretrained(path)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>", chat_template=_TEMPLATE).save_pretrained(path)
    return path
