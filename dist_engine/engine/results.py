"""Builds the Python API's results from deltas."""

from dist_engine.engine.core import Job
from dist_engine.engine.outputs import CompletionOutput, Delta, Logprob, RequestOutput
from dist_engine.engine.tokenizer import Tokenizer
from dist_engine.protocol import TokenLogprobs


def request_output(
    request_id: str, job: Job, choices: list[Delta], tokenizer: Tokenizer | None, first_index: int = 0
) -> RequestOutput:
    """`choices` holds all that each of the job's choices has produced."""
    text_of = tokenizer.token_text if tokenizer and job.params.detokenize else lambda _: None

    def table(token: int, entry: TokenLogprobs) -> dict[int, Logprob]:
        found = {token: Logprob(entry.logprob, entry.rank, text_of(token))}
        for rank, (other, logprob) in enumerate(zip(entry.top_ids, entry.top_logprobs, strict=True), start=1):
            found[other] = Logprob(logprob, rank, text_of(other))
        return found

    outputs = [
        CompletionOutput(
            index=choice.index - first_index,
            text=choice.text,
            token_ids=choice.token_ids,
            cumulative_logprob=None if choice.logprobs is None else sum(entry.logprob for entry in choice.logprobs),
            logprobs=None if choice.logprobs is None else list(map(table, choice.token_ids, choice.logprobs)),
            finish_reason=choice.finish_reason,
            stop_reason=choice.stop_reason,
        )
        for choice in choices
    ]
    scores = choices[0].prompt_logprobs
    return RequestOutput(
        request_id=request_id,
        prompt=job.text,
        prompt_token_ids=job.prompt,
        prompt_logprobs=None if scores is None else [None, *map(table, job.prompt[1:], scores)],
        outputs=outputs,
        finished=len(outputs) == job.params.n and all(output.finished() for output in outputs),
        num_cached_tokens=choices[0].cached_tokens,
    )
