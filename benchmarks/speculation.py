"""What speculative decoding gains with real weights, and what it costs where it cannot gain.

python benchmarks/speculation.py real             SmolLM2-1.7B, one request at a time
python benchmarks/speculation.py useless MODEL    on a GPU: a folder with the config.json of a model with MTP
"""

import argparse
import logging
import random
import time
from typing import Any, NamedTuple

from dist_engine import LLM, SamplingParams

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [
    "Why is the sky blue?",
    "Give me some tips for a job interview.",
    "Write a Python function that checks whether a number is prime.",
    "Write a short story about a lighthouse keeper.",
]
EDITS = [
    "Rename the variable `total` to `result` in this function, and reply with the whole function.\n\n"
    "def mean_length(words):\n    total = 0\n    for word in words:\n        if word.strip():\n"
    "            total += len(word.strip())\n    if not words:\n        return 0.0\n    return total / len(words)",
    "Correct the spelling in this text, and reply with the whole text.\n\n"
    "The commitee met on Tuesday to discuss the new library. Its members agreed that the reading room should stay "
    "open untill nine, and that children should recieve their cards free of charge.",
]
# The prompts, and the drafter that suits them.
TASKS: dict[str, tuple[list[str], dict[str, Any]]] = {
    "chat": (CHAT, {"method": "draft_model", "model": DRAFT_MODEL, "num_speculative_tokens": 4}),
    "copy and edit": (
        EDITS,
        {"method": "ngram", "num_speculative_tokens": 7, "prompt_lookup_min": 2, "prompt_lookup_max": 4},
    ),
}
TEMPERATURES = (0.0, 0.7)
BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
OUTPUT = 256


class Run(NamedTuple):
    replies: list[list[int]]
    tokens_per_second: float
    drafts: int
    draft_tokens: int
    accepted: int

    @property
    def acceptance(self) -> str:
        if not self.drafts:
            return "no drafts"
        length = 1 + self.accepted / self.drafts
        drafted = self.draft_tokens / self.drafts
        return f"mean acceptance length {length:.2f} in {self.drafts} drafts of {drafted:.1f} tokens"


def timed(llm: LLM, batches: list[list[Any]], params: SamplingParams) -> Run:
    def counts() -> tuple[int, int, int]:
        stats = llm._engine.replicas[0].stats
        return stats.drafts, stats.draft_tokens, stats.accepted_tokens

    before = counts()
    started = time.perf_counter()
    results = [result for batch in batches for result in llm.generate(batch, params, use_tqdm=False)]
    seconds = time.perf_counter() - started
    replies = [list(result.outputs[0].token_ids) for result in results]
    drafting = (new - old for new, old in zip(counts(), before, strict=True))
    return Run(replies, sum(map(len, replies)) / seconds, *drafting)


def run_task(llm: LLM, messages: list[str], tokens: int) -> list[Run]:
    """Return a run at each temperature. The prompts are in the prefix cache by then, so this times decoding."""
    chats = [[{"role": "user", "content": message}] for message in messages]
    prompts = [result.prompt_token_ids for result in llm.chat(chats, SamplingParams(max_tokens=2), use_tqdm=False)]
    batches = [[prompt] for prompt in prompts]
    return [
        timed(llm, batches, SamplingParams(temperature=temperature, seed=0, max_tokens=tokens))
        for temperature in TEMPERATURES
    ]


def real(target: str, tokens: int, fixed: bool) -> None:
    settings: dict[str, Any] = {"dtype": "bfloat16", "max_model_len": 1024, "max_num_seqs": 8}
    with LLM(target, **settings) as llm:
        plain = {name: run_task(llm, messages, tokens) for name, (messages, _) in TASKS.items()}
    for name, (messages, drafter) in TASKS.items():
        fixed_lengths = [[1, 1, drafter["num_speculative_tokens"]]] if fixed else []
        lengths = {"num_speculative_tokens_per_batch_size": fixed_lengths}
        with LLM(target, speculative_config=drafter | lengths, **settings) as llm:
            runs = run_task(llm, messages, tokens)
        for temperature, without, run in zip(TEMPERATURES, plain[name], runs, strict=True):
            same = sum(ours == theirs for ours, theirs in zip(run.replies, without.replies, strict=True))
            print(
                f"{name}, {drafter['method']}, temperature {temperature}: {run.acceptance}; "
                f"{without.tokens_per_second:.2f} to {run.tokens_per_second:.2f} tokens/s, "
                f"{run.tokens_per_second / without.tokens_per_second:.2f}x; {same} of {len(messages)} replies the same",
                flush=True,
            )


def decode_at_each_size(model: str, sizes: list[int], tokens: int, drafter: dict[str, Any] | None) -> list[Run]:
    rng = random.Random(0)
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    settings: dict[str, Any] = {"load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": 512}
    with LLM(model, speculative_config=drafter, max_num_seqs=max(sizes), **settings) as llm:
        # The first size runs twice, and its first run only warms up.
        batches = [[rng.choices(range(100), k=16) for _ in range(size)] for size in (sizes[0], *sizes)]
        return [timed(llm, [batch], params) for batch in batches][1:]


def useless(model: str, sizes: list[int], tokens: int) -> None:
    """Print what drafts cost when none is right. With random weights, an MTP layer knows nothing of its target."""
    plain = decode_at_each_size(model, sizes, tokens, None)
    drafted = decode_at_each_size(model, sizes, tokens, {"method": "mtp", "num_speculative_tokens": 3})
    for size, without, run in zip(sizes, plain, drafted, strict=True):
        print(
            f"batch {size}: {without.tokens_per_second:,.0f} to {run.tokens_per_second:,.0f} tokens/s, "
            f"{run.tokens_per_second / without.tokens_per_second:.3f}x; {run.acceptance}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    gains = commands.add_parser("real")
    gains.add_argument("--target", default=TARGET, help="A model with SmolLM2's vocabulary.")
    gains.add_argument("--tokens", type=int, default=64, help="The most in a reply.")
    gains.add_argument("--fixed", action="store_true", help="Always the longest drafts, and not the measured length.")
    costs = commands.add_parser("useless")
    costs.add_argument("model")
    costs.add_argument("--batch-sizes", type=int, nargs="+", default=BATCH_SIZES)
    costs.add_argument("--tokens", type=int, default=OUTPUT)
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.WARNING)
    if arguments.command == "real":
        real(arguments.target, arguments.tokens, arguments.fixed)
    else:
        useless(arguments.model, arguments.batch_sizes, arguments.tokens)


if __name__ == "__main__":
    main()
