"""/v1/completions."""

from dist_engine.engine.input_processor import InputProcessor, TokenizedRequest
from dist_engine.engine.outputs import Delta
from dist_engine.engine.tokenizer import Tokenizer
from dist_engine.errors import InvalidRequest
from dist_engine.server.bodies import MAX_PROMPTS, Completion, split_prompts
from dist_engine.server.choices import ChoicesReply
from dist_engine.server.decoding import Json

_DEFAULT_MAX_TOKENS = 16  # OpenAI's


class CompletionReply(ChoicesReply):
    """The reply to a completion request, which has `n` choices for each of its prompts."""

    id_prefix = "cmpl-"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, body: Completion, input_processor: InputProcessor, model: str) -> None:
        requests = prepare_prompts(body, input_processor)
        super().__init__(body, requests, model, input_processor.tokenizer)
        self._body = body
        self._echoes: list[str] = []  # the text of each prompt, if the reply repeats it
        if body.echo:
            self._echoes = [_echo_text(body, request, input_processor.tokenizer) for request in requests]

    def _choice(self, delta: Delta, first: bool) -> Json:
        body = self._body
        prompt_index = delta.index // self._n
        request = self.requests[prompt_index]
        starts_with_echo = first and body.echo
        choice: Json = {
            "index": delta.index,
            "text": self._echoes[prompt_index] + delta.text if starts_with_echo else delta.text,
            "logprobs": None,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
            "token_ids": delta.token_ids if body.return_token_ids else None,
            "prompt_token_ids": request.prompt_list() if first and body.return_token_ids else None,
            "prompt_logprobs": None,
        }
        if delta.logprobs is not None:
            writer = self._logprobs[delta.index]
            if starts_with_echo:  # the prompt's first token has no log-probability
                runs = ([None], delta.prompt_logprobs or (), delta.logprobs)
                choice["logprobs"] = writer.for_completion(request.prompt_list() + delta.token_ids, *runs)
            else:
                choice["logprobs"] = writer.for_completion(delta.token_ids, delta.logprobs)
        if delta.prompt_logprobs is not None and body.prompt_logprobs is not None:
            choice["prompt_logprobs"] = self._logprobs[delta.index].for_prompt(
                request.prompt_list(), delta.prompt_logprobs
            )
        return choice


def prepare_prompts(
    body: Completion, input_processor: InputProcessor, default_max_tokens: int | None = _DEFAULT_MAX_TOKENS
) -> list[TokenizedRequest]:
    """Validate and tokenize each prompt. With no limit from anywhere, a reply can fill the context."""
    defaults = input_processor.generation_config.defaults
    max_tokens = min(filter(None, (defaults.get("max_tokens"), default_max_tokens)), default=None)
    params = body.sampling(defaults | {"max_tokens": max_tokens})
    params.logprobs = body.logprobs
    if body.echo and body.logprobs is not None and body.prompt_logprobs is None:
        params.prompt_logprobs = body.logprobs
    prompts = split_prompts(body.prompt)
    if len(prompts) > MAX_PROMPTS:
        raise InvalidRequest(f"prompt holds {len(prompts)} prompts, and the limit is {MAX_PROMPTS}.", "prompt")
    requests = input_processor.prepare(
        [{"prompt": prompt, "cache_salt": body.cache_salt} for prompt in prompts],
        params,
        add_special_tokens=body.add_special_tokens,
        exact=body.max_tokens is not None,
    )
    return input_processor.with_priority(requests, body.priority)


def _echo_text(body: Completion, request: TokenizedRequest, tokenizer: Tokenizer | None) -> str:
    """The prompt as the model reads it: the client's own text, unless that was token ids or may have been truncated."""
    if request.text is not None and body.truncate_prompt_tokens is None:
        return request.text
    return tokenizer.decode(request.prompt_list()) if tokenizer else ""
