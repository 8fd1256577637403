"""From a caller's prompt or conversation to a request that is safe to run. Safe to call from several threads."""

import asyncio
import copy
import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from msgspec import structs

from dist_engine.chat.model import ChatModel
from dist_engine.chat.prompt.images import ImageTokens
from dist_engine.chat.request import Turn
from dist_engine.config.engine import EngineConfig
from dist_engine.engine import validation
from dist_engine.engine.generation_config import GenerationConfig
from dist_engine.engine.handover import Handover, split_params
from dist_engine.engine.params import SamplingParams
from dist_engine.engine.tickets import Rejection
from dist_engine.engine.tokenizer import Tokenizer
from dist_engine.errors import InvalidRequest
from dist_engine.media.parts import ImagePart
from dist_engine.media.preparing import PreparedImage
from dist_engine.media.reader import ImageReader, ReadImages, usable
from dist_engine.media.spans import expand_text, locate
from dist_engine.protocol import Adapter, Image, Prompt, Sampling, TokenIds
from dist_engine.structured.grammar_writer import GrammarJob, GrammarWriter, OutputConstraint
from dist_engine.structured.thinking_budget import thinking_budget

# Text, token ids, a `TextPrompt` or a `TokensPrompt`.
PromptType = str | Sequence[int] | Mapping[str, Any]
# In a prompt of token ids: the markers of the images whose tokens it has. A text has the markers within it.
IMAGE_MARKERS = "image markers"
_MAX_SHOWN_SALT = 256  # characters. Each choice carries a copy, and each event of a first block.


@dataclass(frozen=True)
class TokenizedRequest:
    """A validated prompt with its settings. It makes `params.n` choices."""

    text: str | None
    prompt: TokenIds
    packed_prompt: Prompt  # the same tokens, as the replicas get them
    params: SamplingParams
    sampling: Sampling
    new_text: bool = False  # the output starts a text, as a chat reply does, and does not continue the prompt
    grammar_job: GrammarJob | None = None  # until `InputProcessor.add_grammar` has written the grammar
    reply_check: bytes | None = None  # see structured/reply_check.py
    rejection: Rejection | None = None  # of its `kv_transfer_params`
    adapter: Adapter | None = None  # from a `LoRARequest`. A server's request has only the name, in its prompt.

    def prompt_list(self) -> list[int]:
        """The prompt, for a result that repeats it."""
        return self.prompt if isinstance(self.prompt, list) else self.prompt.tolist()

    def with_adapter(self, name: str, adapter: Adapter) -> Self:
        return replace(self, packed_prompt=structs.replace(self.packed_prompt, adapter_name=name), adapter=adapter)

    def with_grammar(self, constraint: OutputConstraint) -> Self:
        sampling = structs.replace(self.sampling, grammar=constraint.grammar)
        return replace(self, sampling=sampling, grammar_job=None, reply_check=constraint.reply_check)


class InputProcessor:
    """Validates and tokenizes requests, in two steps: `prepare`, and then `add_grammar`.

    A pickled copy, such as a helper process has, can take only the first until it calls `open_helpers`.
    """

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self.tokenizer = None if config.settings.skip_tokenizer_init else Tokenizer.of(config)
        self.generation_config = GenerationConfig.of(config, self.tokenizer.eos_token_id if self.tokenizer else None)
        pretrained = self.tokenizer.pretrained if self.tokenizer else None
        settings = config.settings
        vision = config.vision
        image_tokens = ImageTokens(vision.placeholder, vision.image_token) if vision else None
        self.chat = ChatModel(
            pretrained, settings.chat_template, settings.tokenizer_mode, config.model.architecture, image_tokens
        )
        self._images: dict[str, PreparedImage] = {}  # by marker
        self.handover = Handover(config)
        self._key_digest = b""
        self._adapter_name = ""
        self.open_helpers()

    def open_helpers(self) -> None:
        self.grammars = GrammarWriter(self.tokenizer, self.generation_config.end_tokens, self.config.model.vocab_size)
        self.image_reader = ImageReader(self.config) if self.config.vision else None

    def close_helpers(self) -> None:
        self.grammars.close()
        if self.image_reader:
            self.image_reader.close()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("grammars", "image_reader")}

    def for_api_key(self, key_digest: bytes) -> Self:
        """A copy whose requests share no cached segment or prefix with those of another API key.

        Otherwise a request's time, or its `cached_tokens`, would confirm one key's guess at another's prompt.
        """
        processor = copy.copy(self)
        processor._key_digest = key_digest
        return processor

    def for_adapter(self, name: str) -> Self:
        """A copy whose requests name one of the engine's adapters."""
        processor = copy.copy(self)
        processor._adapter_name = name
        return processor

    async def read_images(
        self, parts: Mapping[str, ImagePart], options: Any, cache_salt: Any, key_digest: bytes = b""
    ) -> ReadImages:
        """Get and prepare images, for `with_images`. `options` are the request's `mm_processor_kwargs`, or None."""
        if self.image_reader is None:
            cause = self.config.why_no_images or "the model has no vision tower"
            raise InvalidRequest(f"This engine takes no images, since {cause}.", "multi_modal_data")
        return await self.image_reader.read(parts, options, self.for_api_key(key_digest)._salt(cache_salt))

    def with_images(self, images: ReadImages) -> Self:
        """A copy for the prompts that have these images' markers."""
        processor = copy.copy(self)
        processor._images = usable(images)
        return processor

    def spell_images(self, text: str) -> str:
        """Return a prompt with its images' tokens in place of their markers."""
        return expand_text(text, self._images)[0] if self._images else text

    def count_tokens(self, text: str, cache_salt: str | None) -> int:
        """The length of a chat's prompt, which need not fit the context."""
        salt = self._salt(cache_salt)
        return len(self.require_tokenizer().encode_prompt(self.spell_images(text), add_special_tokens=False, salt=salt))

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InvalidRequest("This needs a tokenizer, and --skip-tokenizer-init is set. Send token ids.", "prompt")
        return self.tokenizer

    def prepare(
        self,
        prompts: Sequence[PromptType],
        params: SamplingParams,
        *,
        add_special_tokens: bool = True,
        exact: bool = False,
        new_text: bool = False,
        turn: Turn | None = None,
    ) -> list[TokenizedRequest]:
        """Validate and tokenize. A chat's prompt has a `turn`.

        With `exact`, a `max_tokens` that does not fit is refused and not cut. For `new_text`, see `Detokenizer`.
        """
        params, transfer_params = split_params(params)
        end_tokens = self.generation_config.end_tokens
        if turn:
            end_tokens |= turn.stop_token_ids
        if turn and turn.keep_special_tokens:
            params = replace(params, skip_special_tokens=False)
        shared = validation.check_sampling(params, self.config, end_tokens)
        validation.check_output_settings(params, self.tokenizer is not None)
        grammar_job = GrammarJob.of(params.structured_outputs, turn)
        if grammar_job:  # a finished grammar allows nothing but the end, so `ignore_eos` cannot apply
            shared = structs.replace(shared, stop_ids=shared.stop_ids | end_tokens)

        requests = []
        for prompt in prompts:
            content, cache_salt = _read_prompt(prompt)
            salt = self._salt(cache_salt)
            content, images = self._expand_images(prompt, content, params)
            ids = self._tokenize(content, params, add_special_tokens, salt)
            packed_prompt = Prompt.of(ids, salt)
            packed_prompt.adapter_name = self._adapter_name
            if images:
                assert self.config.vision
                packed_prompt.images = locate(ids, images, self.config.vision)
            if params.skip_reading_prefix_cache:  # no other request has this salt, so nothing cached can match
                packed_prompt.salt = os.urandom(32)
                packed_prompt.is_private = True
            if cache_salt and self.config.kv_events:
                packed_prompt.cache_salt = _shown_salt(cache_salt)
            max_tokens = validation.check_length(len(ids), params.max_tokens, self.config, exact)
            sampling = structs.replace(shared, max_tokens=max(max_tokens, 1))
            thinking = thinking_budget(params.thinking_token_budget, sampling, ids, self.tokenizer, turn)
            request = TokenizedRequest(
                text=content if isinstance(content, str) else None,
                prompt=ids,
                packed_prompt=packed_prompt,
                params=params,
                sampling=structs.replace(sampling, thinking=thinking),
                new_text=new_text,
                grammar_job=grammar_job,
            )
            requests.append(request)
        return self._with_transfer_params(requests, transfer_params) if transfer_params else requests

    def _expand_images(self, prompt: PromptType, content: Any, params: SamplingParams) -> tuple[Any, list[Image]]:
        """Return a prompt's text or ids with all its images' tokens, and those images."""
        if not self._images:
            return content, []
        if isinstance(content, str):
            content, images = expand_text(content, self._images)
        else:
            markers = prompt.get(IMAGE_MARKERS, ()) if isinstance(prompt, Mapping) else ()
            images = [self._images[marker].image for marker in markers]
        if images and params.truncate_prompt_tokens is not None:
            raise InvalidRequest("truncate_prompt_tokens could cut an image. Drop it.", "truncate_prompt_tokens")
        return content, images

    def _with_transfer_params(self, requests: list[TokenizedRequest], params: Any) -> list[TokenizedRequest]:
        marked = self.handover.mark([request.packed_prompt for request in requests], params)
        return [
            replace(request, packed_prompt=prompt, rejection=rejection)
            for request, (prompt, rejection) in zip(requests, marked, strict=True)
        ]

    def with_priority(self, requests: list[TokenizedRequest], priority: Any) -> list[TokenizedRequest]:
        """Validate a priority, and give it to these requests."""
        checked = validation.check_priority(priority, self.config)
        return [
            replace(request, packed_prompt=structs.replace(request.packed_prompt, priority=checked))
            for request in requests
        ]

    def add_grammar(self, requests: list[TokenizedRequest]) -> list[TokenizedRequest]:
        """Complete the result of one call of `prepare`. A helper process writes the grammar, which can take seconds."""
        job = requests[0].grammar_job if requests else None
        if job is None:
            return requests
        constraint = self.grammars.submit(job).result()
        return [request.with_grammar(constraint) for request in requests]

    async def add_grammar_async(self, requests: list[TokenizedRequest]) -> list[TokenizedRequest]:
        """The same, with no thread held meanwhile. Cancelling stops the helper."""
        job = requests[0].grammar_job if requests else None
        if job is None:
            return requests
        constraint = await asyncio.wrap_future(self.grammars.submit(job))
        return [request.with_grammar(constraint) for request in requests]

    def _salt(self, cache_salt: Any) -> bytes:
        """The digest of the API key and a request's `cache_salt`. It is empty if there is neither."""
        salt = b""
        if cache_salt is not None:
            if not isinstance(cache_salt, str) or not cache_salt:
                raise InvalidRequest("cache_salt must be a string that is not empty.", "cache_salt")
            salt = hashlib.sha256(cache_salt.encode(errors="surrogatepass")).digest()
        if self._key_digest:
            salt = hashlib.sha256(hashlib.sha256(self._key_digest).digest() + salt).digest()
        return salt

    def _tokenize(self, content: Any, params: SamplingParams, add_special_tokens: bool, salt: bytes) -> TokenIds:
        """The checked token ids of a text or a list of ids, truncated if `params` asks for that."""
        keep = validation.check_truncation(params, self.config)
        keeps_start = params.truncation_side == "right"
        if isinstance(content, str):
            tokenizer = self.require_tokenizer()
            if keep is None:
                validation.check_characters(len(content), tokenizer.longest_token, self.config)
            else:
                content = _shorten(content, tokenizer.max_text_bytes, keeps_start)
            content = tokenizer.encode_prompt(content, add_special_tokens, salt) if content else []
        ids = validation.check_prompt(content, self.config)
        if keep is None:
            return ids
        return ids[:keep] if keeps_start else ids[-keep:]


def _shown_salt(cache_salt: str) -> str:
    """A `cache_salt` as KV events show it: itself, or its digest if it is too long or is no valid text."""
    if len(cache_salt) <= _MAX_SHOWN_SALT and cache_salt.isprintable():
        return cache_salt
    return hashlib.sha256(cache_salt.encode(errors="surrogatepass")).hexdigest()


def _shorten(text: str, size: int, keeps_start: bool) -> str:
    """Drop whole words until a text has `size` bytes at most. If that would leave little, it stays as it is."""
    data = text.encode(errors="surrogatepass")
    if len(data) <= size:
        return text
    # The word at the cut is dropped too, since it may be torn, even within a character.
    whole_words = data[:size].rsplit(maxsplit=1)[:-1] if keeps_start else data[-size:].split(maxsplit=1)[1:]
    kept = b"".join(whole_words)
    if len(kept) <= size // 2:
        return text
    return kept.decode(errors="surrogatepass")


def _read_prompt(prompt: PromptType) -> tuple[Any, Any]:
    """A prompt's text or ids, and its `cache_salt` or None."""
    content: Any = prompt
    salt = None
    if isinstance(prompt, Mapping):
        content = prompt.get("prompt_token_ids", prompt.get("prompt"))
        salt = prompt.get("cache_salt")
        if prompt.get("prompt_embeds") is not None:
            raise InvalidRequest("prompt_embeds is not supported.", "prompt_embeds")
    if not hasattr(content, "__iter__"):
        raise InvalidRequest('A prompt is text, {"prompt": text} or {"prompt_token_ids": ids}.', "prompt")
    return content, salt
