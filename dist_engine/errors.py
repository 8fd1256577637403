"""The errors that users see. Each message names the cause; a hint says what to do about it."""


class EngineError(Exception):
    """The base of all errors here. The command line prints one without a traceback."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(f"{message}\n\n  {hint}" if hint else message)


class Refusal(EngineError, ValueError):
    """The engine will not start with this usage, configuration or backend. Exit status 2."""


class EngineFailure(EngineError, RuntimeError):
    """A rank died, stalled or raised. Exit status 1."""


class ResizeInProgress(EngineError):
    """The engine runs one resize at a time."""


class InvalidRequest(EngineError, ValueError):
    """One request is wrong, and no other is affected. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class PromptTooLong(InvalidRequest):
    """The prompt does not fit the context.

    It has a class of its own because agents shorten their history when they see their API's exact wording for this.
    `tokens` is the prompt's length, or an estimate if it was too long to tokenize. `maximum` is the most that fit.
    """

    def __init__(self, message: str, tokens: int, maximum: int, param: str = "prompt") -> None:
        super().__init__(message, param)
        self.tokens = tokens
        self.maximum = maximum

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Pickle it with all its arguments, so that a helper process can raise it."""
        return type(self), (str(self), self.tokens, self.maximum, self.param)


def quote(error: BaseException) -> str:
    """Another exception's type and message, to include in one of ours."""
    return f"{type(error).__name__}: {error}"


def counted(number: int, noun: str) -> str:
    """A count for a message, as "1 rank" or "2 ranks"."""
    return f"{number} {noun}s" if number > 1 else f"{number} {noun}"
