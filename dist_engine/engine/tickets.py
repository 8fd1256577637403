"""`kv_transfer_params`: how a prefill server tells a decode server, through a router, where a prompt's cache is.

They hold a ticket for each prompt. They pass through hands that the servers do not trust, so each ticket is signed
with the cluster's secret. Otherwise a client could make a server connect to any address.
"""

import hmac
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta, Struct

from dist_engine.executors.host_protocol import cluster_keys
from dist_engine.protocol import Prompt

# A router may queue and retry a request between its two halves, and the servers' clocks may differ.
TICKET_SECONDS = 600

# Why a prompt's `kv_transfer_params` are not followed.
Rejection = Literal["forged", "expired", "no_ticket", "kv_role"]


class Ticket(Struct, frozen=True):
    """Permission to fetch one prompt's cache from the stores of one replica."""

    prompt_id: str
    stores: list[str]  # the addresses of their side channels
    expires: Annotated[int, Meta(ge=0, le=2**53)]  # Unix time
    signature: str


@dataclass(frozen=True)
class Redeemed:
    """The stores to fetch a prompt from, or why there are none."""

    stores: list[str]
    rejection: Rejection | None = None


def params_with(tickets: Iterable[Ticket | None]) -> dict[str, Any]:
    """The `kv_transfer_params` of a prefill server's reply. A prompt has no ticket if a stop string ended it."""
    listed = [msgspec.structs.asdict(ticket) for ticket in tickets if ticket]
    return {"do_remote_prefill": True, "do_remote_decode": False, "tickets": listed}


class TicketSigner:
    """Issues and redeems tickets. The servers of a cluster all have the same key."""

    def __init__(self, key: bytes) -> None:
        self._key = key

    @classmethod
    def of_cluster(cls) -> Self:
        _, private_key = cluster_keys()
        return cls(hmac.digest(private_key, b"kv_transfer_params", "sha256"))

    def issue(self, prompt: Prompt, stores: list[str]) -> Ticket:
        prompt_id = self._prompt_id(prompt)
        expires = int(time.time()) + TICKET_SECONDS
        return Ticket(prompt_id, stores, expires, self._sign(prompt_id, stores, expires))

    def redeem(self, params: Any, prompts: list[Prompt]) -> list[Redeemed]:
        """Find each prompt's stores in a client's `kv_transfer_params`, which may hold anything."""
        try:
            tickets = msgspec.convert(params, _Tickets).tickets
        except (msgspec.ValidationError, UnicodeError):
            return [Redeemed([], "forged")] * len(prompts)
        by_prompt_id = {ticket.prompt_id: ticket for ticket in tickets}
        return [self._redeem(by_prompt_id.get(self._prompt_id(prompt))) for prompt in prompts]

    def _redeem(self, ticket: Ticket | None) -> Redeemed:
        if ticket is None:
            return Redeemed([], "no_ticket")
        expected = self._sign(ticket.prompt_id, ticket.stores, ticket.expires)
        if not (ticket.signature.isascii() and hmac.compare_digest(ticket.signature, expected)):
            return Redeemed([], "forged")
        if time.time() > ticket.expires:
            return Redeemed([], "expired")
        return Redeemed(ticket.stores)

    def _prompt_id(self, prompt: Prompt) -> str:
        """A name for the tokens under one API key and `cache_salt`. It is keyed, so it confirms no guess at them."""
        return self._digest(msgspec.msgpack.encode(["prompt", prompt.salt, prompt.tokens]))

    def _sign(self, prompt_id: str, stores: list[str], expires: int) -> str:
        return self._digest(ascii(["ticket", prompt_id, stores, expires]).encode())

    def _digest(self, message: bytes) -> str:
        return hmac.digest(self._key, message, "sha256").hex()


class _Tickets(Struct):
    tickets: list[Ticket]
