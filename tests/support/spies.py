"""Watching calls without changing them."""


def spy(monkeypatch, owner, name):
    """Returns a list that gets the arguments and the result of each call."""
    calls, function = [], getattr(owner, name)

    def recorded(*arguments):
        result = function(*arguments)
        calls.append((*arguments, result))
        return result

    monkeypatch.setattr(owner, name, recorded)
    return calls
