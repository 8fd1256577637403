"""The /render routes. They give a request's token ids and settings, so that a router can look its prompt up."""

from dataclasses import fields

import msgspec

from dist_engine.config.server import ApiSettings
from dist_engine.engine.input_processor import InputProcessor, TokenizedRequest
from dist_engine.engine.params import PYTHON_ONLY, SamplingParams
from dist_engine.errors import InvalidRequest
from dist_engine.protocol import Image
from dist_engine.server.bodies import Chat, Choices, Completion
from dist_engine.server.chat import ChatReply, prepare_turn
from dist_engine.server.completions import CompletionReply, prepare_prompts
from dist_engine.server.decoding import Json
from dist_engine.server.limits import MAX_SIZE, check_request_size
from dist_engine.server.reply import MAX_REQUEST_ID, new_request_id

_SHOWN_FIELDS = [field for field in fields(SamplingParams) if field.name not in PYTHON_ONLY]


def render_chat(body: Chat, input_processor: InputProcessor, model: str, settings: ApiSettings) -> Json:
    _, requests = prepare_turn(body, input_processor, settings)
    (rendered,) = _render(body, requests, model)
    return {"request_id": _request_id(body, ChatReply.id_prefix), **rendered}


def render_completion(body: Completion, input_processor: InputProcessor, model: str) -> list[Json]:
    """Return an entry for each prompt."""
    entries = _render(body, prepare_prompts(body, input_processor), model)
    request_id = _request_id(body, CompletionReply.id_prefix)
    return [{"request_id": f"{request_id}-{index}", **rendered} for index, rendered in enumerate(entries)]


def _request_id(body: Choices, prefix: str) -> str:
    return prefix + (body.request_id or new_request_id())[:MAX_REQUEST_ID]


def _render(body: Choices, requests: list[TokenizedRequest], model: str) -> list[Json]:
    """Return each request in the form of vLLM's `GenerateRequest`, but for its id."""
    check_request_size(requests, requests[0].params.n)
    shared: Json = {
        "sampling_params": _changed_params(requests[0].params),
        "model": model,
        "stream": body.stream,
        "stream_options": body.stream_options,
        "cache_salt": body.cache_salt,
        "priority": body.priority,
        "kv_transfer_params": None,
    }
    _check_repeated_size(shared, len(requests))
    entries = []
    for request in requests:
        params = shared["sampling_params"] | {"max_tokens": request.sampling.max_tokens}
        prompt = {"token_ids": request.prompt_list(), "features": _features(request.packed_prompt.images)}
        entries.append({**prompt, **shared, "sampling_params": params})
    return entries


def _features(images: list[Image]) -> Json | None:
    """Return the images' names, as KV events give them, and their places."""
    if not images:
        return None
    places = [{"offset": image.start, "length": image.stop - image.start} for image in images]
    return {"mm_hashes": {"image": [image.name for image in images]}, "mm_placeholders": {"image": places}}


def _changed_params(params: SamplingParams) -> Json:
    """Return the fields that do not have their default."""
    changed = [field.name for field in _SHOWN_FIELDS if getattr(params, field.name) != field.default]
    return {name: getattr(params, name) for name in changed}


def _check_repeated_size(shared: Json, num_prompts: int) -> None:
    """Refuse a request whose settings, which the reply repeats for each prompt, would make that huge."""
    size = len(msgspec.json.encode(shared)) * num_prompts
    if size > MAX_SIZE:
        raise InvalidRequest(
            f"The reply would repeat this request's settings for {num_prompts} prompts, in {size} bytes. "
            f"The limit is {MAX_SIZE}: send several requests.",
            "prompt",
        )
