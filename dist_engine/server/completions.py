"""/v1/completions."""

from typing import Any

from dist_engine.engine.input_processor import InputProcessor
from dist_engine.engine.outputs import Delta
from dist_engine.errors import InvalidRequest
from dist_engine.server.bodies import MAX_PROMPTS, Completion, Json
from dist_engine.server.choices import ChoicesReply


class CompletionReply(ChoicesReply):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: Completion, input_processor: InputProcessor, model: str) -> None:
        defaults = input_processor.generation_config.defaults
        params = body.sampling(defaults | {"max_tokens": min(defaults.get("max_tokens", 16), 16)})
        params.logprobs = body.logprobs
        if body.echo and body.logprobs is not None and body.prompt_logprobs is None:
            params.prompt_logprobs = body.logprobs
        prompts = [{"prompt": prompt, "cache_salt": body.cache_salt} for prompt in _prompts(body.prompt)]
        requests = input_processor.prepare(
            prompts, params, add_special_tokens=body.add_special_tokens, exact=body.max_tokens is not None
        )
        super().__init__(body, requests, model, input_processor.tokenizer)
        self._body, self._echoes = body, []
        for request in requests if body.echo else ():
            whole = request.text is not None and body.truncate_prompt_tokens is None
            self._echoes.append(
                request.text
                if whole
                else input_processor.tokenizer.decode(request.prompt)
                if input_processor.tokenizer
                else ""
            )

    def _choice(self, delta: Delta, first: bool) -> Json:
        body, nth = self._body, delta.index // self._n
        prompt, echoes = self.requests[nth].prompt, first and body.echo
        choice: Json = {
            "index": delta.index,
            "text": f"{self._echoes[nth]}{delta.text}" if echoes else delta.text,
            "logprobs": None,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
            "token_ids": delta.token_ids if body.return_token_ids else None,
            "prompt_token_ids": prompt if first and body.return_token_ids else None,
            "prompt_logprobs": None,
        }
        if delta.logprobs is not None:
            echoed, runs = (prompt, ([None], delta.prompt_logprobs or ())) if echoes else ([], ())
            writer = self._logprobs[delta.index]
            choice["logprobs"] = writer.for_completion(echoed + delta.token_ids, *runs, delta.logprobs)
        if delta.prompt_logprobs is not None and body.prompt_logprobs is not None:
            choice["prompt_logprobs"] = self._logprobs[delta.index].for_prompt(prompt, delta.prompt_logprobs)
        return choice


def _prompts(prompt: str | list[Any]) -> list[Any]:
    if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int):
        return [prompt]
    if len(prompt) > MAX_PROMPTS:
        raise InvalidRequest(f"prompt holds {len(prompt)} prompts, and the limit is {MAX_PROMPTS}.", "prompt")
    return prompt
