"""Tags that the tiny models' vocabularies lack."""

from dist_engine.protocol import ThinkingBudget
from dist_engine.structured.thinking import ThinkingTracker


def tracker(words, **budget):
    return ThinkingTracker(ThinkingBudget(**budget), [word.encode() for word in words])


def test_harmony_cannot_open_more_reasoning_once_the_budget_is_spent():
    words = ["<|channel|>", "analysis", "<|message|>", "<|end|>", "<|start|>", "assistant", "final", "hm"]
    tags = {"openings": [b"<|channel|>analysis<|message|>"], "closings": [b"<|end|><|start|>assistant"]}
    thinking = tracker(words, max_tokens=2, is_open=False, closing_ids=[3, 4, 5], reopening_ids=[0, 1], **tags)
    thinking.feed([0, 1, 2, 7, 7])
    forced = []
    while (token := thinking.forced_token) is not None:
        forced.append(words[token])
        thinking.feed([token])
    assert forced == ["<|end|>", "<|start|>", "assistant"]
    thinking.feed([0])
    assert words[thinking.banned_token] == "analysis"
    thinking.feed([6])
    assert thinking.is_over


def test_a_closing_tag_is_found_in_another_tokenization():
    words = ["</", "think", ">", ".</", ">\n"]
    tags = {"openings": [b"<think>"], "closings": [b"</think>"]}
    thinking = tracker(words, max_tokens=3, is_open=True, closing_ids=[0, 1, 2], **tags)
    thinking.feed([3, 1, 4])
    assert thinking.is_over and thinking.forced_token is None
