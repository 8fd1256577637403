"""From a caller's prompt or conversation to a request that is safe to run. Safe to call from several threads."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from msgspec import structs

from dist_engine.chat.model import ChatModel, Turn
from dist_engine.config.engine import EngineConfig
from dist_engine.engine import validation
from dist_engine.engine.generation_config import GenerationConfig
from dist_engine.engine.params import SamplingParams
from dist_engine.engine.structured import GrammarWriter
from dist_engine.engine.tokenizer import Tokenizer
from dist_engine.errors import InvalidRequest
from dist_engine.protocol import Sampling

Prompt = str | Sequence[int] | Mapping[str, Any]


@dataclass(frozen=True)
class TokenizedRequest:
    """A validated prompt with its settings. It makes `params.n` choices."""

    text: str | None
    prompt: list[int]
    params: SamplingParams
    sampling: Sampling
    new_text: bool = False  # the output starts a text, as a chat reply does, and does not continue the prompt
    reply_check: bytes | None = None  # see engine/reply_check.py


class Intake:
    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self.tokenizer = None if config.settings.skip_tokenizer_init else Tokenizer.of(config)
        self.generation_config = GenerationConfig.of(config, self.tokenizer.eos_token_id if self.tokenizer else None)
        pretrained = self.tokenizer.pretrained if self.tokenizer else None
        self.chat = ChatModel(pretrained, config.settings.chat_template, config.settings.tokenizer_mode)
        self.grammars = GrammarWriter(self.tokenizer, self.generation_config.end_tokens, config.model.vocab_size)

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InvalidRequest("This needs a tokenizer, and --skip-tokenizer-init is set. Send token ids.", "prompt")
        return self.tokenizer

    def prepare(
        self,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        *,
        add_special_tokens: bool = True,
        exact: bool = False,
        new_text: bool = False,
        turn: Turn | None = None,
    ) -> list[TokenizedRequest]:
        """With `exact`, a `max_tokens` that does not fit is refused and not cut. A chat's prompt has a `turn`."""
        end_tokens, top = self.generation_config.end_tokens, None
        if turn:
            end_tokens, top = end_tokens | turn.stop_token_ids, turn.grammar
            params = replace(params, skip_special_tokens=False) if turn.keep_special_tokens else params
        sampling = validation.check_sampling(params, self.config, end_tokens)
        validation.check_output_settings(params, self.tokenizer is not None)
        requests = []
        for prompt in prompts:
            content, salt = _read(prompt)
            ids = self._tokenize(content, params, add_special_tokens)
            length = validation.check_length(len(ids), params.max_tokens, self.config, exact)
            salt = os.urandom(32) if params.skip_reading_prefix_cache else salt
            own = structs.replace(sampling, max_tokens=max(length, 1), cache_salt=salt)
            requests.append(TokenizedRequest(content if isinstance(content, str) else None, ids, params, own, new_text))
        if top or params.structured_outputs is not None:  # last, since it is the slowest check
            grammar = self.grammars.write(params.structured_outputs, top)
            # A finished grammar allows nothing but the end, so `ignore_eos` cannot apply.
            changes = {"grammar": grammar, "stop_ids": sampling.stop_ids | end_tokens}
            return [replace(each, sampling=structs.replace(each.sampling, **changes)) for each in requests]
        return requests

    def _tokenize(self, content: Any, params: SamplingParams, add_special_tokens: bool) -> list[int]:
        keep, keeps_start = validation.check_truncation(params, self.config), params.truncation_side == "right"
        if isinstance(content, str):
            tokenizer = self.require_tokenizer()
            if keep is None:
                validation.check_characters(len(content), tokenizer.longest_token, self.config)
            else:
                content = _shorten(content, tokenizer.max_text_bytes, keeps_start)
            content = tokenizer.encode(content, add_special_tokens) if content else []
        ids = validation.check_prompt(content, self.config)
        if keep is None:
            return ids
        return ids[:keep] if keeps_start else ids[-keep:]


def _shorten(text: str, size: int, keeps_start: bool) -> str:
    """Drop whole words until a text has `size` bytes at most. If that would leave little, it stays as it is."""
    data = text.encode(errors="surrogatepass")
    if len(data) <= size:
        return text
    # The word at the cut may be torn, even within a character.
    kept = b"".join(data[:size].rsplit(maxsplit=1)[:-1] if keeps_start else data[-size:].split(maxsplit=1)[1:])
    return kept.decode(errors="surrogatepass") if len(kept) > size // 2 else text


def _read(prompt: Prompt) -> tuple[Any, bytes]:
    """The text or the ids, and a digest of the cache salt."""
    content, salt = prompt, None
    if isinstance(prompt, Mapping):
        content, salt = prompt.get("prompt_token_ids", prompt.get("prompt")), prompt.get("cache_salt")
        for name in ("multi_modal_data", "prompt_embeds"):
            if prompt.get(name) is not None:
                raise InvalidRequest(f"{name} is not supported.", name)
    if not hasattr(content, "__iter__"):
        raise InvalidRequest('A prompt is text, {"prompt": text} or {"prompt_token_ids": ids}.', "prompt")
    if salt is not None and not (isinstance(salt, str) and salt):
        raise InvalidRequest("cache_salt must be a string that is not empty.", "cache_salt")
    return content, hashlib.sha256(salt.encode(errors="surrogatepass")).digest() if salt else b""
