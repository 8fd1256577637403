"""Turns a chat request into its prompt: chooses the template, sets its variables, and ends the prompt as asked."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

from dist_engine.chat.formats import HARMONY, ReasoningFormat, ToolFormat
from dist_engine.chat.messages import read_messages
from dist_engine.chat.prompt import deepseek_v4, deepseek_v32, gemma4, harmony, kimi
from dist_engine.chat.prompt.images import ImageTokens, render_with_images, with_result_images_after
from dist_engine.chat.prompt.probing import Render
from dist_engine.chat.prompt.template import Template
from dist_engine.chat.reasoning import ends_with, unfinished_reasoning, without_reasoning
from dist_engine.chat.request import ChatRequest
from dist_engine.chat.tools import select_tools
from dist_engine.chat.vocabulary import TagVocabulary
from dist_engine.config.server import ApiSettings
from dist_engine.errors import InvalidRequest

_HARMONY_EFFORTS = ("low", "medium", "high")
_THINKING_SWITCHES = ("enable_thinking", "thinking")  # templates know one or the other
_BY_TOKENIZER_MODE: dict[str, Render] = {"deepseek_v32": deepseek_v32.render, "deepseek_v4": deepseek_v4.render}
_BY_ARCHITECTURE: dict[str, Render] = {
    "DeepseekV32ForCausalLM": deepseek_v32.render,
    "DeepseekV4ForCausalLM": deepseek_v4.render,
}


class RenderedPrompt(NamedTuple):
    text: str
    prefill: str  # what a continued message has written of the reply


class PromptRenderer:
    """Renders the prompts of one model. It keeps the templates that it has used, since probing one is slow."""

    def __init__(
        self,
        tokenizer: Any,
        vocabulary: TagVocabulary,
        source: str | None,
        tokenizer_mode: str,
        architecture: str,
        image_tokens: ImageTokens | None,
    ) -> None:
        """`source` is the text of a template that replaces the model's, or None."""
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._source = source
        self._tokenizer_mode = tokenizer_mode
        self._architecture = architecture
        self._image_tokens = image_tokens
        self._cached_template = lru_cache(16)(self._make_template)

    def render(
        self, request: ChatRequest, settings: ApiSettings, calls: ToolFormat | None, reasoning: ReasoningFormat | None
    ) -> RenderedPrompt:
        """Render a request. `calls` and `reasoning` are the model's formats, if they are known."""
        if self._tokenizer is None:
            raise InvalidRequest("This needs a tokenizer, and --skip-tokenizer-init is set. Send token ids.", "prompt")
        tools = _tools_to_describe(request, settings)
        variables = self._variables(request, settings)
        template = self._template(request, tools, variables)
        messages = read_messages(request.messages)
        if self._image_tokens:
            messages = list(with_result_images_after(messages))
        if request.reasoning_effort:
            traits = template.traits
            if calls is HARMONY:  # its template takes any word, and its model knows three
                traits = replace(traits, efforts=_HARMONY_EFFORTS)
            explicit_effort = (request.chat_template_kwargs or {}).get("reasoning_effort")
            variables["reasoning_effort"] = explicit_effort or traits.nearest_effort(request.reasoning_effort)

        is_continued = request.continue_final_message and messages[-1].role == "assistant"
        thought = unfinished_reasoning(messages, reasoning) if reasoning and is_continued else None
        if reasoning and thought is not None:
            # Templates close the reasoning of a message that they write, or drop it. So it is appended here.
            variables |= {"add_generation_prompt": True, "continue_final_message": False}
            prompt = template.prompt(messages[:-1], tools, variables, calls, reasoning)
            opening = reasoning.openings[0]
            if not ends_with(prompt, reasoning.openings):
                prompt += opening
            return RenderedPrompt(prompt + thought, prefill=opening + thought)

        prompt = template.prompt(messages, tools, variables, calls, reasoning)
        if request.reasoning_effort == "none" and variables["add_generation_prompt"] and not variables["thinking"]:
            prompt = without_reasoning(prompt, reasoning, template.traits.has_thinking_switch)
        return RenderedPrompt(prompt, prefill=messages[-1].content if is_continued else "")

    def _variables(self, request: ChatRequest, settings: ApiSettings) -> dict[str, Any]:
        """The template's variables: the server's defaults, then what `reasoning_effort` implies, then the request's."""
        if request.add_generation_prompt and request.continue_final_message:
            raise InvalidRequest("continue_final_message needs add_generation_prompt false.", "continue_final_message")
        variables = _with_both_switches(settings.default_chat_template_kwargs or {})
        if request.reasoning_effort:
            variables |= dict.fromkeys(_THINKING_SWITCHES, request.reasoning_effort != "none")
        variables |= _with_both_switches(request.chat_template_kwargs or {})
        if reserved := sorted(self._reserved_names.intersection(variables)):
            raise InvalidRequest(f"chat_template_kwargs cannot set {', '.join(reserved)}.", "chat_template_kwargs")
        if request.documents:
            variables["documents"] = request.documents
        starts_reply = not request.continue_final_message and request.add_generation_prompt is not False
        variables["add_generation_prompt"] = starts_reply
        variables["continue_final_message"] = request.continue_final_message
        return variables

    @cached_property
    def _reserved_names(self) -> set[str]:
        """The variables that a request may not set. They steer transformers, and one would replace the template."""
        parameters = inspect.signature(self._tokenizer.apply_chat_template).parameters
        return {*parameters, "messages"} - {"documents"}

    def _template(self, request: ChatRequest, tools: Sequence[Any] | None, variables: Mapping[str, Any]) -> Template:
        """The request's template, or else the server's, a built-in renderer, or the model's."""
        with_tools = bool(tools)
        source = request.chat_template or self._source
        if source is None and (built_in := self._built_in_renderer(variables)):
            return self._cached_template(built_in, with_tools)
        if not (source or self._tokenizer.chat_template):
            raise InvalidRequest("This model has no chat template. Give one with --chat-template.", "messages")
        try:
            source = self._tokenizer.get_chat_template(source, tools)
        except ValueError as error:  # it has several, and none is the default
            raise InvalidRequest(f"{error!s:.500}", "messages") from None
        return self._cached_template(source, with_tools)

    def _built_in_renderer(self, variables: Mapping[str, Any]) -> Render | None:
        """What serves in place of the model's own template, if anything does."""
        if self._tokenizer_mode in _BY_TOKENIZER_MODE:
            return _BY_TOKENIZER_MODE[self._tokenizer_mode]
        if self._tokenizer_mode != "auto":
            return None
        template = self._tokenizer.chat_template
        if template:
            is_harmony = harmony.CHANNELS in str(template)
            # Only gpt-oss's own template declares the browser and the Python tool.
            needs_template = variables.get("builtin_tools")
            return harmony.render if is_harmony and not needs_template else None
        if self._architecture in _BY_ARCHITECTURE:  # V3.2-Exp has one of those, but ships a template
            return _BY_ARCHITECTURE[self._architecture]
        return harmony.render if self._vocabulary.has_harmony_tokens else None

    def _make_template(self, source: str | Render, with_tools: bool) -> Template:
        if not isinstance(source, str):
            return Template(source, source="", with_tools=with_tools)
        render = partial(self._tokenizer.apply_chat_template, chat_template=source, tokenize=False)
        if self._image_tokens:
            render = partial(render_with_images, render, self._image_tokens)
        if kimi.VARIABLE in source:
            render = partial(kimi.render_with_typescript, render)
        if gemma4.CALL_OPENER in source:
            render = partial(gemma4.render_with_text_first, render)
        return Template(render, source, with_tools)


def _with_both_switches(variables: Mapping[str, Any]) -> dict[str, Any]:
    """A copy in which a thinking switch that is set under one name is set under the other too."""
    for name in _THINKING_SWITCHES:
        if name in variables:
            return dict.fromkeys(_THINKING_SWITCHES, variables[name]) | dict(variables)
    return dict(variables)


def _tools_to_describe(request: ChatRequest, settings: ApiSettings) -> Sequence[Any] | None:
    """The tools that the prompt shows, or None if there are none."""
    if request.tool_choice == "none" and settings.exclude_tools_when_tool_choice_none:
        return None
    if request.tools and isinstance(request.tool_choice, Mapping):
        selection = select_tools(request.tools, request.tool_choice)
        if not selection.forced:  # no grammar keeps the model from the others
            return [tool for tool in request.tools if tool["function"]["name"] in selection.tools] or None
    return request.tools or None
