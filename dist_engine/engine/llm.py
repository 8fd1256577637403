"""Offline generation, with vLLM's calls."""

import itertools
import queue
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from typing import Any

from dist_engine.config.settings import Settings
from dist_engine.engine.console import ProgressBar
from dist_engine.engine.core import Engine, Event, Job
from dist_engine.engine.outputs import Delta, RequestOutput, join
from dist_engine.engine.params import SamplingParams
from dist_engine.engine.results import request_output
from dist_engine.errors import EngineError, InvalidRequest

Prompt = str | Sequence[int] | Mapping[str, Any]


def read_prompt(prompt: Prompt) -> str | list[int]:
    content = prompt.get("prompt_token_ids", prompt.get("prompt")) if isinstance(prompt, Mapping) else prompt
    if not hasattr(content, "__iter__"):
        raise InvalidRequest('A prompt is text, {"prompt": text} or {"prompt_token_ids": ids}.', "prompt")
    return content if isinstance(content, str) else list(content)  # type: ignore[arg-type]


def run_jobs(engine: Engine, jobs: list[Job], show_progress: bool) -> Iterator[list[Delta]]:
    """Yield each job's whole choices, in the jobs' order, as soon as it and all before it are done."""
    inbox: queue.SimpleQueue[list[tuple[Any, Event]]] = queue.SimpleQueue()
    ids = engine.submit(jobs, inbox.put)
    deltas: list[list[Delta]] = [[] for _ in ids]
    started, finished, tokens, first = time.monotonic(), 0, 0, 0
    try:
        with ProgressBar(show_progress) as bar:
            for job in jobs:
                own = deltas[first : first + job.params.n]
                while not all(choice and choice[-1].finish_reason for choice in own):
                    for _, event in inbox.get():
                        if isinstance(event, EngineError):
                            raise event
                        deltas[event.index].append(event)
                        finished, tokens = finished + bool(event.finish_reason), tokens + len(event.token_ids)
                    speed = f" ({finished} of {len(ids)} done, {tokens / (time.monotonic() - started):,.0f} tokens/s)"
                    bar.show("generating", finished / len(ids), speed)
                yield [join(choice) for choice in own]
                for choice in own:
                    choice.clear()
                first += job.params.n
    finally:
        engine.abort(ids)


class LLM:
    """Starts an engine. The keyword arguments are the command line's flags, with underscores."""

    def __init__(self, model: str | PathLike[str], **settings: Any) -> None:
        self._engine = Engine(Settings.of({"model": model, **settings}))
        self._request_ids = itertools.count()
        self._finalizer = weakref.finalize(self, self._engine.close)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """One result for each prompt, in order. If any prompt is invalid, none is run."""
        single = isinstance(prompts, str | Mapping) or (len(prompts) and hasattr(prompts[0], "__index__"))
        listed: Any = [prompts] if single else prompts
        settings = self._each(sampling_params, len(listed))
        jobs = [
            self._engine.prepare(read_prompt(prompt), params) for prompt, params in zip(listed, settings, strict=True)
        ]
        return self._run(jobs, use_tqdm)

    def _each(self, params: SamplingParams | Sequence[SamplingParams] | None, count: int) -> Sequence[SamplingParams]:
        if params is None or isinstance(params, SamplingParams):
            return [params or self.get_default_sampling_params()] * count
        if len(params) != count:
            raise InvalidRequest(f"There are {count} prompts, but {len(params)} SamplingParams.", "sampling_params")
        return params

    def _run(self, jobs: list[Job], show_progress: bool) -> list[RequestOutput]:
        results, tokenizer = run_jobs(self._engine, jobs, bool(show_progress)), self._engine.tokenizer
        return [
            request_output(str(next(self._request_ids)), job, choices, tokenizer, choices[0].index)
            for choices, job in zip(results, jobs, strict=True)
        ]

    def get_default_sampling_params(self) -> SamplingParams:
        """The model's own defaults, from its generation config."""
        return SamplingParams(**self._engine.generation_config.defaults)

    def get_tokenizer(self) -> Any:
        """The transformers tokenizer."""
        return self._engine.require_tokenizer().pretrained

    def status(self) -> dict[str, Any]:
        """What a server's /status would say."""
        return self._engine.status()

    def close(self) -> None:
        """End the ranks and free their memory. Also happens when the object is collected or the program ends."""
        self._finalizer()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
