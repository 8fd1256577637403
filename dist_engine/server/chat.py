"""/v1/chat/completions."""

from collections.abc import Callable
from functools import partial

from dist_engine.config.server import ApiSettings
from dist_engine.engine.chat import content_text
from dist_engine.engine.intake import Intake
from dist_engine.engine.outputs import Delta
from dist_engine.engine.params import SamplingParams, StructuredOutputsParams
from dist_engine.errors import InvalidRequest
from dist_engine.server import tools
from dist_engine.server.bodies import Chat, Json, Tokenize, Tool, convert
from dist_engine.server.reasoning import ReasoningSplitter, expected_thought
from dist_engine.server.reply import Reply


def render(body: Chat | Tokenize, intake: Intake, settings: ApiSettings) -> str:
    variables = (settings.default_chat_template_kwargs or {}) | (body.chat_template_kwargs or {})
    variables |= {name: value for name in ("documents", "reasoning_effort") if (value := getattr(body, name, None))}
    asked = body.add_generation_prompt
    return intake.render_chat(
        body.messages,
        tools=body.tools,
        add_generation_prompt=not body.continue_final_message if asked is None else asked,
        continue_final_message=body.continue_final_message,
        variables=variables,
    )


class ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: Chat, intake: Intake, model: str, settings: ApiSettings) -> None:
        params = body.sampling({"max_tokens": None} | intake.generation_config.defaults)
        if body.max_completion_tokens is not None:
            params.max_tokens = body.max_completion_tokens
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
        params.logprobs = body.top_logprobs if body.logprobs else None
        reader, prompt = _arrange_tools(body, params, settings), render(body, intake, settings)
        thought = expected_thought(settings.reasoning_parser, prompt) if settings.reasoning_parser else None
        tags = [*(reader().tags if reader else ()), *((thought.opening, thought.closing) if thought else ())]
        if any(map(intake.require_tokenizer().is_special, tags)):
            params.skip_special_tokens = False
        requests = intake.prepare(
            [{"prompt": prompt, "cache_salt": body.cache_salt}],
            params,
            add_special_tokens=body.add_special_tokens,
            exact=(body.max_tokens, body.max_completion_tokens) != (None, None),
            thought=thought,
        )
        super().__init__(body, requests, model, intake.tokenizer)
        self._body, self._role, final = body, settings.response_role, body.messages[-1]
        self._echo = content_text(final.get("content"), "messages") if body.echo and final["role"] == self._role else ""
        self._splitters = [ReasoningSplitter(thought) for _ in range(body.n)] if thought else []
        self._readers = [reader() for _ in range(body.n)] if reader else []

    def _choice(self, delta: Delta, first: bool) -> tuple[Json, Json]:
        body, writer, prompt = self._body, self._logprobs[delta.index], self.requests[0].prompt
        finish: str | None = delta.finish_reason
        reasoning, content, calls = "", delta.text, list[Json]()
        if self._splitters:
            reasoning, content = self._splitters[delta.index].feed(content, bool(finish))
        if self._readers:
            reader = self._readers[delta.index]
            content, calls = reader.feed(content, bool(finish))
            calls = calls if body.parallel_tool_calls else [call for call in calls if call["index"] == 0]
            if finish == "stop" and reader.calls and not isinstance(body.tool_choice, Tool):
                finish = "tool_calls"
        message = self._message(self._echo * first + content, reasoning * body.include_reasoning, calls, first)
        choice = {
            "index": delta.index,
            "delta" if self.streamed else "message": message,
            "logprobs": None if delta.logprobs is None else writer.for_chat(delta.token_ids, delta.logprobs),
            "finish_reason": finish,
            "stop_reason": delta.stop_reason,
            "token_ids": delta.token_ids if body.return_token_ids else None,
        }
        if not first:
            return choice, {}
        scores = None if delta.prompt_logprobs is None else writer.for_prompt(prompt, delta.prompt_logprobs)
        return choice, {"prompt_token_ids": prompt if body.return_token_ids else None, "prompt_logprobs": scores}

    def _message(self, content: str, reasoning: str, calls: list[Json], first: bool) -> Json:
        # vLLM has used both names for the reasoning.
        parts = {"reasoning": reasoning, "reasoning_content": reasoning, "tool_calls": calls}
        if self.streamed:
            message: Json = {"role": self._role, "content": content} if first else {"content": content}
            return message | {name: part for name, part in parts.items() if part}
        for call in calls:
            del call["index"]
        message = {"role": self._role, "content": content or (None if calls or reasoning else ""), "refusal": None}
        return message | {name: part or None for name, part in parts.items()}


def _arrange_tools(body: Chat, params: SamplingParams, settings: ApiSettings) -> Callable[[], tools.CallReader] | None:
    """What makes a reader for each choice. A forced call also sets the grammar in `params`."""
    functions = [tool.function for tool in convert(body.tools or [], list[Tool], "tools")]
    choice = body.tool_choice or "auto"
    if choice == "none" or (choice == "auto" and not functions):
        return None
    if choice == "auto":
        if not (settings.enable_auto_tool_choice and settings.tool_call_parser):
            needs = "a server started with --enable-auto-tool-choice and --tool-call-parser"
            raise InvalidRequest(f'tool_choice "auto" needs {needs}. Name a tool, or use "required".', "tool_choice")
        return tools.READERS[settings.tool_call_parser]
    if params.structured_outputs is not None:
        raise InvalidRequest("A forced tool call cannot be combined with structured output.", "tool_choice")
    if isinstance(choice, Tool):
        functions = [function for function in functions if function.name == choice.function.name]
    if not functions:
        raise InvalidRequest("tool_choice asks for a function that is not in tools.", "tool_choice")
    if isinstance(choice, Tool):
        params.structured_outputs = StructuredOutputsParams(json=tools.arguments_schema(functions[0]))
        return partial(tools.NamedCall, functions[0].name)
    params.structured_outputs = tools.any_call_grammar(functions, body.parallel_tool_calls)
    return tools.RequiredCalls
