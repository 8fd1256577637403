"""A chat request, and what it takes to run one on this model. Safe to call from several threads."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

from dist_engine.chat import formats
from dist_engine.chat.formats import HARMONY, HARMONY_ANSWERS, HARMONY_REASONING, ReasoningFormat, ToolFormat
from dist_engine.chat.grammars.builder import Grammar, LarkBuilder
from dist_engine.chat.grammars.guarded import GuardedGrammarWriter
from dist_engine.chat.messages import read_messages
from dist_engine.chat.parsing.parser import ReplyParser, with_prefill
from dist_engine.chat.prompt import deepseek_v32, gemma4, harmony, kimi
from dist_engine.chat.prompt.probing import Render
from dist_engine.chat.prompt.template import Template
from dist_engine.chat.reasoning import ReplyStart, ends_with, start_of_reply, unfinished_reasoning, without_reasoning
from dist_engine.chat.reply import ReplyFormat
from dist_engine.chat.tools import ToolSelection, select_tools
from dist_engine.chat.vocabulary import TagVocabulary
from dist_engine.config.server import ApiSettings
from dist_engine.errors import InvalidRequest, Refusal, quote

_HARMONY_TOKENS = {"<|start|>", "<|channel|>", "<|message|>", "<|end|>"}
_HARMONY_EFFORTS = ("low", "medium", "high")
_THINKING_SWITCHES = ("enable_thinking", "thinking")  # templates know one or the other


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    """The fields mean what they do in OpenAI's and vLLM's chat API."""

    messages: Any
    tools: Sequence[Any] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool = True
    structured: bool = False  # the request has a `response_format`, or other structured output
    reasoning_effort: str | None = None
    documents: Sequence[Mapping[str, Any]] | None = None
    chat_template: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    add_generation_prompt: bool | None = None  # None: unless the final message is continued
    continue_final_message: bool = False


@dataclass(frozen=True, kw_only=True)
class Turn:
    """The assistant's next turn: how to generate it, and how to read it. Plain data, which can be pickled."""

    prompt: str
    grammar: Grammar | None  # if None, the request's structured output applies as it is
    keep_special_tokens: bool
    stop_token_ids: frozenset[int]
    named_call: bool
    is_reasoning: bool  # the prompt leaves the reply inside its reasoning
    reply: ReplyFormat

    def parser(self) -> ReplyParser:
        """A parser for one choice. It is cheap, since the prefill has been parsed already."""
        return ReplyParser(self.reply)


class ChatModel:
    def __init__(
        self, tokenizer: Any, chat_template: str | None = None, tokenizer_mode: str = "auto", architecture: str = ""
    ) -> None:
        """`tokenizer` is transformers', or None. `chat_template` is a template, its file, or None for the model's."""
        self._tokenizer = tokenizer
        self._source = chat_template
        self._mode = tokenizer_mode
        self._architecture = architecture
        if chat_template is not None and "{" not in chat_template:
            try:
                self._source = Path(chat_template).expanduser().read_text(encoding="utf-8-sig")
            except (OSError, ValueError) as error:
                raise Refusal(f"--chat-template is neither a template nor a readable file. {quote(error)}") from None
        self._make_caches()

    def __getstate__(self) -> dict[str, Any]:
        """The caches stay behind. A template's file has been read already, and may be gone."""
        return {name: getattr(self, name) for name in ("_tokenizer", "_source", "_mode", "_architecture")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._make_caches()

    def _make_caches(self) -> None:
        self._vocabulary = TagVocabulary(self._tokenizer)
        self._template_of = lru_cache(16)(self._make_template)

    def render(self, request: ChatRequest, settings: ApiSettings | None = None) -> str:
        """The prompt alone."""
        return self._prompt(request, settings or ApiSettings())[0]

    def prepare(self, request: ChatRequest, settings: ApiSettings) -> Turn:
        choice = select_tools(request.tools, request.tool_choice)
        model_calls, reasoning = self._formats(settings)
        is_harmony = model_calls is HARMONY
        calls = _call_format(choice, model_calls, may_choose=settings.enable_auto_tool_choice or is_harmony)
        prompt, prefill = self._prompt(request, settings)
        start = start_of_reply(reasoning, prompt, prefill)
        markup = [form.markup for form in (calls, start.reasoning) if form]
        tags = self._vocabulary.tags_in(" ".join([*markup, *HARMONY_ANSWERS] if is_harmony else markup))
        reply = ReplyFormat(
            reasoning=start.reasoning,
            calls=calls,
            tools=choice.tools,
            parallel_calls=request.parallel_tool_calls and choice.mode != "named",
            call_tags_in_reasoning=formats.call_tags(calls) if calls else (),
        )
        if choice.forced or (request.structured and (calls or start.reasoning)):
            grammar, reply = _constrain(reply, start, tags, has_answer=not choice.forced)
        elif calls and any(tool.strict for tool in choice.tools.values()):
            grammar, reply = _guard(reply, calls, start, tags, self._vocabulary.tags.values())
        else:
            grammar = None
            reply = with_prefill(reply, start.prefill)
        end_tokens = model_calls.end_tokens if model_calls and (calls or is_harmony) else ()
        added_ids = self._vocabulary.added_ids
        return Turn(
            prompt=prompt,
            grammar=grammar,
            keep_special_tokens=self._vocabulary.any_special(tags.values()),
            stop_token_ids=frozenset(added_ids[token] for token in end_tokens if token in added_ids),
            named_call=choice.mode == "named",
            is_reasoning=start.is_reasoning,
            reply=replace(reply, tag_spellings=self._tag_spellings(reply)),
        )

    def _tag_spellings(self, reply: ReplyFormat) -> dict[int, str]:
        if reply.reasoning is None:
            return {}
        ends = ("<|end|>",) if reply.is_harmony else reply.reasoning.closings + reply.call_tags_in_reasoning
        return self._vocabulary.spellings_for(ends)

    def _formats(self, settings: ApiSettings) -> tuple[ToolFormat | None, ReasoningFormat | None]:
        calls = formats.TOOL_FORMATS.get(settings.tool_call_parser or "")
        reasoning = formats.REASONING_FORMATS.get(settings.reasoning_parser or "")
        if calls is HARMONY or reasoning is HARMONY_REASONING or self._has_harmony_tokens:
            return HARMONY, HARMONY_REASONING
        return calls, reasoning

    def _prompt(self, request: ChatRequest, settings: ApiSettings) -> tuple[str, str]:
        """The prompt, and what a continued message has written of the reply."""
        if self._tokenizer is None:
            raise InvalidRequest("This needs a tokenizer, and --skip-tokenizer-init is set. Send token ids.", "prompt")
        tools = _tools_to_describe(request, settings)
        variables = self._variables(request, settings)
        template = self._template(request, tools, variables)
        messages = read_messages(request.messages)
        calls, reasoning = self._formats(settings)
        if request.reasoning_effort:
            # Harmony's template takes any word, and its model knows three.
            known = replace(template.traits, efforts=_HARMONY_EFFORTS) if calls is HARMONY else template.traits
            asked = (request.chat_template_kwargs or {}).get("reasoning_effort")
            variables["reasoning_effort"] = asked or known.nearest_effort(request.reasoning_effort)
        is_continued = request.continue_final_message and messages[-1].role == "assistant"
        prefill = messages[-1].content if is_continued else ""
        thought = unfinished_reasoning(messages, reasoning) if reasoning and is_continued else None
        if reasoning and thought is not None:
            # Templates close the reasoning of a message that they write, or drop it.
            variables |= {"add_generation_prompt": True, "continue_final_message": False}
            prompt = template.prompt(messages[:-1], tools, variables, calls, reasoning)
            opening = reasoning.openings[0]
            if not ends_with(prompt, reasoning.openings):
                prompt += opening
            return prompt + thought, opening + thought
        prompt = template.prompt(messages, tools, variables, calls, reasoning)
        if request.reasoning_effort == "none" and variables["add_generation_prompt"] and not variables["thinking"]:
            prompt = without_reasoning(prompt, reasoning, template.traits.has_thinking_switch)
        return prompt, prefill

    def _variables(self, request: ChatRequest, settings: ApiSettings) -> dict[str, Any]:
        """The template's arguments. A request's own replace its `reasoning_effort`, which replaces the server's."""
        if request.add_generation_prompt and request.continue_final_message:
            raise InvalidRequest("continue_final_message needs add_generation_prompt false.", "continue_final_message")
        effort = request.reasoning_effort
        variables = dict[str, Any]()
        asked = {"enable_thinking": effort != "none"} if effort else {}
        for given in (settings.default_chat_template_kwargs or {}, asked, request.chat_template_kwargs or {}):
            switches = [given[name] for name in _THINKING_SWITCHES if name in given]
            variables |= (dict.fromkeys(_THINKING_SWITCHES, switches[0]) if switches else {}) | dict(given)
        if taken := sorted(self._reserved.intersection(variables)):
            raise InvalidRequest(f"chat_template_kwargs cannot set {', '.join(taken)}.", "chat_template_kwargs")
        if request.documents:
            variables["documents"] = request.documents
        generates = not request.continue_final_message and request.add_generation_prompt is not False
        return variables | {
            "add_generation_prompt": generates,
            "continue_final_message": request.continue_final_message,
        }

    @cached_property
    def _reserved(self) -> set[str]:
        """These would steer transformers and not the template, and one of them would replace the template."""
        return {*inspect.signature(self._tokenizer.apply_chat_template).parameters, "messages"} - {"documents"}

    def _template(self, request: ChatRequest, tools: Sequence[Any] | None, variables: Mapping[str, Any]) -> Template:
        source = request.chat_template or self._source
        if source is None and (renderer := self._built_in_renderer(variables)):
            return self._template_of(renderer, bool(tools))
        if not (source or self._tokenizer.chat_template):
            raise InvalidRequest("This model has no chat template. Give one with --chat-template.", "messages")
        try:
            return self._template_of(self._tokenizer.get_chat_template(source, tools), bool(tools))
        except ValueError as error:  # it has several, and none is the default
            raise InvalidRequest(f"{error!s:.500}", "messages") from None

    def _built_in_renderer(self, variables: Mapping[str, Any]) -> Render | None:
        """What serves in place of the model's own template, if anything does."""
        if self._mode == "deepseek_v32":
            return deepseek_v32.render
        if self._mode != "auto":
            return None
        template = self._tokenizer.chat_template
        if template:
            # Only gpt-oss's template declares the browser and the Python tool.
            asks_for_template = variables.get("builtin_tools")
            return harmony.render if harmony.CHANNELS in str(template) and not asks_for_template else None
        if self._architecture == "DeepseekV32ForCausalLM":  # V3.2-Exp has it too, but ships a template
            return deepseek_v32.render
        return harmony.render if self._has_harmony_tokens else None

    @property
    def _has_harmony_tokens(self) -> bool:
        return self._vocabulary.added_ids.keys() >= _HARMONY_TOKENS

    def _make_template(self, source: str | Render, with_tools: bool) -> Template:
        if not isinstance(source, str):
            return Template(source, "", with_tools)
        render = partial(self._tokenizer.apply_chat_template, chat_template=source, tokenize=False)
        if kimi.VARIABLE in source:
            render = partial(kimi.render_with_typescript, render)
        if gemma4.CALL_OPENER in source:
            render = partial(gemma4.render_with_text_first, render)
        return Template(render, source, with_tools)


def _call_format(choice: ToolSelection, own: ToolFormat | None, may_choose: bool) -> ToolFormat | None:
    if choice.mode == "none":
        return None
    if choice.mode == "auto" and not (own and may_choose):
        needs = "a server started with --enable-auto-tool-choice and --tool-call-parser"
        raise InvalidRequest(f'tool_choice "auto" needs {needs}. Name a tool, or use "required".', "tool_choice")
    for name in choice.tools if own and not own.is_object else ():
        if not (own and name and own.name_pattern.fullmatch(name)):
            raise InvalidRequest(f"This model's format for calls cannot hold the name {name!r:.100}.", "tools")
    return own or (formats.ARGUMENTS_ONLY if choice.mode == "named" else formats.JSON_LIST)


def _constrain(
    reply: ReplyFormat, start: ReplyStart, tags: Mapping[str, int], has_answer: bool
) -> tuple[Grammar, ReplyFormat]:
    """The grammar for a whole reply. It goes on with open reasoning, and after any other prefill starts anew."""
    grammar = LarkBuilder(tags).write(reply, start, has_answer)
    reply = replace(reply, constrained=True, call_tags_in_reasoning=())
    return grammar, with_prefill(reply, start.prefill if start.is_reasoning else "")


def _guard(
    reply: ReplyFormat, calls: ToolFormat, start: ReplyStart, tags: Mapping[str, int], special_ids: Collection[int]
) -> tuple[Grammar, ReplyFormat]:
    """The grammar for strict tools. Reasoning may quote a call, so there only a special token begins one."""
    tokens = tuple(tag for tag in reply.call_tags_in_reasoning if tag in tags)
    reply = with_prefill(replace(reply, guarded=True, call_tags_in_reasoning=tokens), start.prefill)
    return GuardedGrammarWriter(reply, calls, tags, special_ids).write(start), reply


def _tools_to_describe(request: ChatRequest, settings: ApiSettings) -> Sequence[Any] | None:
    if request.tool_choice == "none" and settings.exclude_tools_when_tool_choice_none:
        return None
    if request.tools and isinstance(request.tool_choice, Mapping):
        choice = select_tools(request.tools, request.tool_choice)
        if not choice.forced:  # no grammar keeps the model from the others
            return [tool for tool in request.tools if tool["function"]["name"] in choice.tools] or None
    return request.tools or None
