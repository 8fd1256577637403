"""Offline generation, with vLLM's calls."""

import itertools
import queue
import time
from collections.abc import Mapping, Sequence, Sized
from dataclasses import replace
from typing import Any

from dist_engine.chat.request import ChatRequest
from dist_engine.console import ProgressBar, log
from dist_engine.coordinator.rollouts import PauseMode
from dist_engine.engine.base import BaseLLM, Loras
from dist_engine.engine.client import Event
from dist_engine.engine.image_inputs import has_media, read_all, read_conversation, read_prompt
from dist_engine.engine.input_processor import PromptType, TokenizedRequest
from dist_engine.engine.output_builder import RequestOutputBuilder
from dist_engine.engine.outputs import Delta, RequestOutput, join
from dist_engine.engine.params import SamplingParams
from dist_engine.engine.rollouts import WeightSource
from dist_engine.errors import EngineError, InvalidRequest
from dist_engine.media.reader import ReadImages

Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM(BaseLLM):
    """Starts an engine. The keyword arguments are the command line's flags, with underscores."""

    _offline = True

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Loras = None,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """One result for each prompt, in order. If any prompt is invalid, none is run. Each can have a `priority`."""
        self._engine.check_serving()
        listed: Any = [prompts] if _is_one_prompt(prompts) else prompts
        images: ReadImages = {}
        if any(map(has_media, listed)):
            listed, images = read_all(read_prompt(self._engine.input_processor, prompt) for prompt in listed)
        requests = self._prepare(listed, images, sampling_params)
        if priority is not None:
            requests = self._with_priorities(requests, priority)
        return self._run(self._with_adapters(requests, lora_request), use_tqdm)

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
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        lora_request: Loras = None,
    ) -> list[RequestOutput]:
        """One result for a conversation, or for each in a list of them."""
        self._engine.check_serving()
        several = len(messages) > 0 and isinstance(messages[0], list | tuple)
        conversations: Any = messages if several else [messages]
        request = ChatRequest(
            messages=(),
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template_kwargs=chat_template_kwargs,
            chat_template=chat_template,
        )
        input_processor = self._engine.input_processor
        images: ReadImages = {}
        if input_processor.config.vision:
            reads = (read_conversation(input_processor, listed, mm_processor_kwargs) for listed in conversations)
            conversations, images = read_all(reads)
        render = input_processor.chat.render
        prompts = [render(replace(request, messages=conversation)) for conversation in conversations]
        requests = self._prepare(
            prompts, images, sampling_params, add_special_tokens=False, new_text=not continue_final_message
        )
        return self._run(self._with_adapters(requests, lora_request), use_tqdm)

    def reset_prefix_cache(self) -> bool:
        """No later request finds what is cached now. Running requests go on. Returns True."""
        self._engine.reset_prefix_cache()
        return True

    def update_weights(self, source: WeightSource, weight_version: str | None = None) -> str:
        """Replace every weight, from a folder or from named tensors. Returns the new version's name."""
        return self._engine.rollouts.update_weights(source, weight_version)

    def get_weight_version(self) -> str:
        return self._engine.rollouts.weight_version()

    def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        """Free the GPU's memory. Level 1 keeps the weights in host memory, and level 2 drops them."""
        self._engine.rollouts.sleep(level, mode)

    def wake_up(self, tags: list[str] | None = None) -> bool:
        """Take back the memory of "weights", of "kv_cache", or by default of both. Returns whether all is awake."""
        return self._engine.rollouts.wake_up(tags)

    def is_sleeping(self) -> bool:
        return self._engine.rollouts.is_sleeping()

    def _prepare(
        self, prompts: Sequence[PromptType], images: ReadImages, params: Params, **options: Any
    ) -> list[TokenizedRequest]:
        """`params` are for all the prompts, or are a list with an entry for each."""
        if params is None or isinstance(params, SamplingParams):
            groups = [(prompts, params or self.get_default_sampling_params())]
        elif len(params) == len(prompts):
            groups = [([prompt], prompt_params) for prompt, prompt_params in zip(prompts, params, strict=True)]
        else:
            raise InvalidRequest(f"There are {len(prompts)} prompts, but {len(params)} SamplingParams.")
        input_processor = self._engine.input_processor.with_images(images)
        requests = []
        for group_prompts, group_params in groups:
            prepared = input_processor.prepare(group_prompts, group_params, **options)
            requests += self._engine.input_processor.add_grammar(prepared)
        return requests

    def _with_priorities(self, requests: list[TokenizedRequest], priorities: Sequence[int]) -> list[TokenizedRequest]:
        if not isinstance(priorities, Sized) or len(priorities) != len(requests):
            message = f"priority must be a list with an integer for each prompt, of which there are {len(requests)}."
            raise InvalidRequest(message, "priority")
        prioritized = []
        for request, priority in zip(requests, priorities, strict=True):
            prioritized += self._engine.input_processor.with_priority([request], priority)
        return prioritized

    def _run(self, requests: list[TokenizedRequest], show_progress: bool) -> list[RequestOutput]:
        all_choices = iter(self._run_to_end(requests, bool(show_progress)))
        tokenizer = self._engine.input_processor.tokenizer
        outputs = []
        for position, request in enumerate(requests):
            choices = list(itertools.islice(all_choices, request.params.n))
            request_id = str(next(self._request_ids))
            builder = RequestOutputBuilder(request_id, request, tokenizer, first_index=choices[0].index)
            for choice in choices:
                builder.add(choice)
                if choice.error:  # which can quote the request, so it is not logged
                    log.warning("Prompt %d failed. Its stop_reason says why", position)
            outputs.append(builder.snapshot())
        return outputs

    def _run_to_end(self, requests: list[TokenizedRequest], show_progress: bool) -> list[Delta]:
        """Every choice of every request, each as one delta."""
        inbox: queue.SimpleQueue[list[tuple[Any, Event]]] = queue.SimpleQueue()
        ids = self._engine.submit(requests, inbox.put)
        deltas: list[list[Delta]] = [[] for _ in ids]  # by choice
        finished: dict[int, Delta] = {}
        num_tokens = 0
        started = time.monotonic()
        try:
            with ProgressBar(show_progress) as bar:
                while len(finished) < len(ids):
                    for _, event in inbox.get():
                        if isinstance(event, EngineError):
                            raise event
                        num_tokens += len(event.token_ids)
                        deltas[event.index].append(event)
                        if event.finish_reason:  # joined now, while the GPU is busy with the others
                            finished[event.index] = join(deltas[event.index])
                            deltas[event.index] = []
                    speed = num_tokens / (time.monotonic() - started)
                    detail = f" ({len(finished)} of {len(ids)} done, {speed:,.0f} tokens/s)"
                    bar.show("generating", len(finished) / len(ids), detail)
        finally:
            self._engine.abort(ids)
        return [finished[index] for index in range(len(ids))]


def _is_one_prompt(prompts: PromptType | Sequence[PromptType]) -> bool:
    """A list of token ids is one prompt, and any other list holds several."""
    if isinstance(prompts, str | Mapping):
        return True
    return len(prompts) > 0 and hasattr(prompts[0], "__index__")
