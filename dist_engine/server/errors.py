"""Errors as HTTP statuses, with OpenAI's error body or Anthropic's."""

from typing import Any

from dist_engine.errors import EngineError, InvalidRequest, PromptTooLong

CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}


class ApiError(EngineError):
    """An error with its HTTP status.

    `anthropic_message` replaces the message in Anthropic's body. That has no code, so its clients go by the wording.
    """

    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        anthropic_message: str | None = None,
    ) -> None:
        super().__init__(message.encode(errors="replace").decode())  # it can quote a lone surrogate
        self.status = status
        self.param = param
        self.code = code
        self.anthropic_message = anthropic_message

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.status, str(self), self.param, self.code, self.anthropic_message)

    @classmethod
    def of(cls, error: EngineError) -> "ApiError":
        """Give an engine's error its status: 400 for the request's fault, and 503 for ours."""
        match error:
            case ApiError():
                return error
            case PromptTooLong():
                wording = f"prompt is too long: {error.tokens} tokens > {error.maximum} maximum"
                return cls(400, str(error), error.param, CONTEXT_LENGTH_EXCEEDED, anthropic_message=wording)
            case InvalidRequest():
                return cls(400, str(error), error.param)
        return cls(503, str(error))

    @property
    def body(self) -> dict[str, Any]:
        """The body in OpenAI's form."""
        if self.status >= 500:
            kind = "server_error"
        elif self.status == 429:
            kind = "rate_limit_error"
        else:
            kind = "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self, request_id: str) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        error = {"type": kind, "message": self.anthropic_message or str(self)}
        return {"type": "error", "error": error, "request_id": request_id}
