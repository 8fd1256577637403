"""The errors that users see. Each message names the cause; a hint says what to do about it."""


class EngineError(Exception):
    """Printed without a traceback by the command line."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(f"{message}\n\n  {hint}" if hint else message)


class Refusal(EngineError, ValueError):
    """The engine will not start with this usage, configuration or backend. Exit status 2."""


class EngineFailure(EngineError, RuntimeError):
    """A rank died, stalled or raised. Exit status 1."""


class InvalidRequest(EngineError, ValueError):
    """One request is wrong. No other request is affected."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class PromptTooLong(InvalidRequest):
    """The prompt does not fit. Each API has its own words for this, on which agents shorten their history.

    `tokens` is the prompt's length, or an estimate if it was too long to tokenize. `maximum` is the most that fit.
    """

    def __init__(self, message: str, tokens: int, maximum: int, param: str = "prompt") -> None:
        super().__init__(message, param)
        self.tokens = tokens
        self.maximum = maximum

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (str(self), self.tokens, self.maximum, self.param)


def quote(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
