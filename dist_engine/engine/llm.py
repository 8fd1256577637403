"""Offline generation, with vLLM's calls."""

import itertools
import queue
import time
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any, Self

from dist_engine.chat.model import ChatRequest
from dist_engine.config.launch import engine_settings
from dist_engine.console import ProgressBar, log, start_log
from dist_engine.engine.core import Engine, Event
from dist_engine.engine.input_processor import PromptType, TokenizedRequest
from dist_engine.engine.outputs import Delta, RequestOutput, join
from dist_engine.engine.params import SamplingParams
from dist_engine.engine.results import Results
from dist_engine.errors import EngineError, InvalidRequest

Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


class Client:
    """What `LLM` and `AsyncLLM` share. The keyword arguments are the command line's flags, with underscores."""

    _offline = False

    def __init__(self, model: str | PathLike[str], **settings: Any) -> None:
        start_log()
        settings.pop("disable_log_stats", None)  # vLLM takes it here too, but only a server logs statistics
        self._engine = Engine(engine_settings({"model": model, **settings}, log.info), self._offline)
        self._finalizer = weakref.finalize(self, self._engine.close)
        self._request_ids = itertools.count()

    def get_default_sampling_params(self) -> SamplingParams:
        """The model's own defaults, from its generation config."""
        return SamplingParams(**self._engine.input_processor.generation_config.defaults)

    def get_tokenizer(self) -> Any:
        """The transformers tokenizer."""
        return self._engine.input_processor.require_tokenizer().pretrained

    def status(self) -> dict[str, Any]:
        """What a server's /status would say."""
        return self._engine.status()

    def close(self) -> None:
        """End the ranks and free their memory. Also happens when the object is collected or the program ends."""
        self._finalizer()

    def _check_call(self, lora_request: object) -> None:
        self._engine.check_process()
        if lora_request is not None:
            raise InvalidRequest("lora_request is not supported. Merge the adapter into the model.", "lora_request")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class LLM(Client):
    """Starts an engine. The keyword arguments are the command line's flags, with underscores."""

    _offline = True

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: None = None,
    ) -> list[RequestOutput]:
        """One result for each prompt, in order. If any prompt is invalid, none is run."""
        self._check_call(lora_request)
        single = isinstance(prompts, str | Mapping) or (len(prompts) and hasattr(prompts[0], "__index__"))
        listed: Any = [prompts] if single else prompts
        return self._run(self._prepare(listed, sampling_params), use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        lora_request: None = None,
    ) -> list[RequestOutput]:
        """One result for a conversation, or for each in a list of them."""
        self._check_call(lora_request)
        several = len(messages) and isinstance(messages[0], list | tuple)
        request = ChatRequest(
            messages=(),
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template_kwargs=chat_template_kwargs,
            chat_template=chat_template,
        )
        render = self._engine.input_processor.chat.render
        prompts = [render(replace(request, messages=each)) for each in (messages if several else [messages])]
        requests = self._prepare(
            prompts, sampling_params, add_special_tokens=False, new_text=not continue_final_message
        )
        return self._run(requests, use_tqdm)

    def reset_prefix_cache(self) -> bool:
        """No later request finds what is cached now. Running requests go on. Returns True."""
        self._engine.reset_prefix_cache()
        return True

    def _prepare(self, prompts: Sequence[PromptType], params: Params, **options: Any) -> list[TokenizedRequest]:
        if params is None or isinstance(params, SamplingParams):
            groups = [(prompts, params or self.get_default_sampling_params())]
        elif len(params) == len(prompts):
            groups = [([prompt], each) for prompt, each in zip(prompts, params, strict=True)]
        else:
            raise InvalidRequest(f"There are {len(prompts)} prompts, but {len(params)} SamplingParams.")
        input_processor = self._engine.input_processor
        requests = []
        for group_prompts, group_params in groups:
            requests += input_processor.add_grammar(input_processor.prepare(group_prompts, group_params, **options))
        return requests

    def _run(self, requests: list[TokenizedRequest], show_progress: bool) -> list[RequestOutput]:
        choices, outputs = iter(self._finish(requests, bool(show_progress))), list[RequestOutput]()
        for request in requests:
            own = list(itertools.islice(choices, request.params.n))
            results = Results(
                str(next(self._request_ids)), request, self._engine.input_processor.tokenizer, own[0].index
            )
            for choice in own:
                results.add(choice)
                if choice.error:  # which can quote the request, so it is not logged
                    log.warning("Prompt %d failed. Its stop_reason says why", len(outputs))
            outputs.append(results.snapshot())
        return outputs

    def _finish(self, requests: list[TokenizedRequest], show_progress: bool) -> list[Delta]:
        """Every choice of every request, whole."""
        inbox: queue.SimpleQueue[list[tuple[Any, Event]]] = queue.SimpleQueue()
        ids = self._engine.submit(requests, inbox.put)
        deltas: list[list[Delta]] = [[] for _ in ids]
        started, finished, tokens = time.monotonic(), 0, 0
        try:
            with ProgressBar(show_progress) as bar:
                while finished < len(ids):
                    for _, event in inbox.get():
                        if isinstance(event, EngineError):
                            raise event
                        (own := deltas[event.index]).append(event)
                        if event.finish_reason:  # now, while the GPU is busy with the others
                            own[:] = [join(own)]
                        finished, tokens = finished + bool(event.finish_reason), tokens + len(event.token_ids)
                    speed = f" ({finished} of {len(ids)} done, {tokens / (time.monotonic() - started):,.0f} tokens/s)"
                    bar.show("generating", finished / len(ids), speed)
        finally:
            self._engine.abort(ids)
        return [choice for (choice,) in deltas]
