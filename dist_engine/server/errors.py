"""Errors as HTTP statuses, with OpenAI's error body or Anthropic's."""

from typing import Any

from dist_engine.errors import EngineError, InvalidRequest

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "api_error",
}


class ApiError(EngineError):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message.encode(errors="replace").decode())  # it can quote a lone surrogate
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: EngineError) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        return cls(400, str(error), error.param) if isinstance(error, InvalidRequest) else cls(503, str(error))

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self, request_id: str) -> dict[str, Any]:
        error = {"type": _ANTHROPIC_TYPES.get(self.status, "invalid_request_error"), "message": str(self)}
        return {"type": "error", "error": error, "request_id": request_id}
