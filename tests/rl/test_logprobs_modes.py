"""--logprobs-mode, against transformers' logits processors."""

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from tests.support.engines import generate, start

SETTINGS = [
    {"temperature": 0.7},
    {"temperature": 0, "repetition_penalty": 1.3},
    {"temperature": 1.5, "top_k": 4, "repetition_penalty": 1.3},
    {"temperature": 0.8, "top_p": 0.5, "logit_bias": {7: 4.0}},
]


def processed(logits, tokens, temperature, top_k=None, top_p=1.0, repetition_penalty=1.0, logit_bias=None):
    ids = torch.tensor([tokens])
    scores = logits[None].clone()
    for token, bias in (logit_bias or {}).items():
        scores[0, token] += bias
    scores = RepetitionPenaltyLogitsProcessor(repetition_penalty)(ids, scores) / (temperature or 1)
    scores = TopKLogitsWarper(top_k or len(logits))(ids, scores)
    return (TopPLogitsWarper(top_p)(ids, scores) if top_p < 1 else scores)[0]


@pytest.mark.parametrize(
    ("mode", "layout"),
    [
        ("processed_logprobs", {"tp": 2}),
        ("processed_logits", {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}),
        ("raw_logits", {}),
    ],
)
def test_each_mode_reports_its_own_values(tiny, mode, layout):
    model = tiny()
    prompt = model.prompts(6)[0] * 3
    with start(model, logprobs_mode=mode, **layout) as llm:
        choices = [generate(llm, [prompt], seed=1, **settings)[0].outputs[0] for settings in SETTINGS]
    for settings, choice in zip(SETTINGS, choices, strict=True):
        tokens = prompt + choice.token_ids
        with torch.no_grad():
            logits = model.model(torch.tensor([tokens])).logits[0]
        for length, table in enumerate(choice.logprobs, start=len(prompt)):
            wanted = logits[length - 1]
            if mode.startswith("processed"):
                wanted = processed(wanted, tokens[:length], **settings)
            if mode.endswith("logprobs"):
                wanted = wanted.log_softmax(0)
            assert [entry.logprob for entry in table.values()] == pytest.approx(wanted[list(table)].tolist(), abs=1e-3)
