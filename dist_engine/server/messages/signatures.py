"""The signatures of thinking blocks. They prove nothing here, but carry omitted thinking to the next turn."""

import base64

from dist_engine.errors import InvalidRequest

_PREFIX = "dist-engine:"


def sign(omitted_thinking: str) -> str:
    """A signature that holds the thinking which the reply leaves out. That can be empty."""
    return _PREFIX + base64.b64encode(omitted_thinking.encode()).decode()


def thinking_in(signature: str) -> str:
    """The thinking that `sign` was given. Another server's signature has none that can be read."""
    if not signature.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        raise InvalidRequest("A thinking block's signature is damaged. Send it back unchanged.", "messages") from None
