"""Errors as statuses with OpenAI's error body."""

from typing import Any

from dist_engine.errors import EngineError, InvalidRequest


class ApiError(EngineError):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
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
        message = str(self).encode(errors="replace").decode()  # it can quote a lone surrogate
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}
