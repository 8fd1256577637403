"""/inference/v1/generate: token ids in, token ids out. It takes what the /render routes give."""

from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar, Literal

from dist_engine.config.vision import VisionSpec
from dist_engine.engine.input_processor import InputProcessor
from dist_engine.engine.outputs import Delta
from dist_engine.errors import InvalidRequest
from dist_engine.protocol import TokenLogprobs
from dist_engine.server.bodies import SAMPLING_FIELDS, Body, Completion, StreamOptions, read_body
from dist_engine.server.choices import ChoicesReply
from dist_engine.server.completions import prepare_prompts
from dist_engine.server.decoding import Json
from dist_engine.server.logprobs import finite, map_tokens

_SAMPLING_PARAMS = {*SAMPLING_FIELDS, "logprobs", "structured_outputs"}


class Generate(Body, kw_only=True):
    lacking: ClassVar[tuple[str, ...]] = ("features", "content_parts", "ec_transfer_params")
    token_ids: list[int]
    sampling_params: Json | None = None
    output_mode: Literal["tokens"] = "tokens"
    request_id: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    cache_salt: str | None = None
    priority: int = 0
    kv_transfer_params: Any = None

    def as_completion(self) -> Completion:
        if not self.token_ids:
            raise InvalidRequest("token_ids is empty.", "token_ids")
        sampling = {name: value for name, value in (self.sampling_params or {}).items() if name in _SAMPLING_PARAMS}
        completion = read_body(sampling | {"prompt": []}, Completion)
        completion.prompt = list(self.token_ids)
        for name in ("request_id", "stream", "stream_options", "cache_salt", "priority", "kv_transfer_params"):
            setattr(completion, name, getattr(self, name))
        completion.return_weight_versions = True
        return completion


class GenerateReply(ChoicesReply):
    id_prefix = "generate-tokens-"

    def __init__(self, body: Generate, input_processor: InputProcessor, model: str) -> None:
        if input_processor.config.vision:
            _refuse_images(body.token_ids, input_processor.config.vision)
        completion = body.as_completion()
        requests = prepare_prompts(completion, input_processor, default_max_tokens=None)
        super().__init__(completion, requests, model, input_processor.tokenizer)

    @cached_property
    def _head(self) -> Json:
        return {"request_id": self.request_id, "output_mode": "tokens", "created": self._created, "model": self._model}

    def _choice(self, delta: Delta, first: bool) -> Json:
        logprobs = None
        if delta.logprobs is not None:
            logprobs = {"content": map_tokens(_position, delta.token_ids, delta.logprobs)}
        return {
            "index": delta.index,
            "token_ids": delta.token_ids,
            "logprobs": logprobs,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
            "sampling_mask": None,  # which TRL reads, and can do without
        }

    def _prompt_fields(self, first: Delta) -> Json:
        if first.prompt_logprobs is None:
            return {"prompt_logprobs": None}
        prompt = self.requests[0].prompt_list()
        return {"prompt_logprobs": self._logprobs[first.index].for_prompt(prompt, first.prompt_logprobs)}


def _refuse_images(token_ids: list[int], vision: VisionSpec) -> None:
    """Refuse a rendered image, whose pixels are missing. A lone image token passes, since a model can sample one."""
    if (vision.image_token_id, vision.image_token_id) in pairwise(token_ids):
        message = "token_ids has an image's tokens, and this route takes no images. Use /v1/chat/completions."
        raise InvalidRequest(message, "token_ids")


def _position(token: int, entry: TokenLogprobs) -> Json:
    likeliest = enumerate(zip(entry.top_ids, entry.top_logprobs, strict=True), start=1)
    top = [{"token_id": other, "logprob": finite(logprob), "rank": rank} for rank, (other, logprob) in likeliest]
    return {"token_id": token, "logprob": finite(entry.logprob), "rank": entry.rank, "top_logprobs": top}
