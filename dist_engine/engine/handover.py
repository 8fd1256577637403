"""Applies a request's `kv_transfer_params` to its prompts. Only a server with no NixlConnector refuses any."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from msgspec import structs

from dist_engine.config.engine import EngineConfig
from dist_engine.engine.params import SamplingParams
from dist_engine.engine.tickets import Redeemed, Rejection, Ticket, TicketSigner
from dist_engine.errors import InvalidRequest
from dist_engine.protocol import Prompt

FIELD = "kv_transfer_params"


class MarkedPrompt(NamedTuple):
    prompt: Prompt  # with its `hands_over` and `peer`
    rejection: Rejection | None = None


def split_params(params: SamplingParams) -> tuple[SamplingParams, Any]:
    """Take `kv_transfer_params` out of `extra_args`, where vLLM has them. Returns the rest, and them or None."""
    if not isinstance(params.extra_args, Mapping) or FIELD not in params.extra_args:
        return params, None
    others = {name: value for name, value in params.extra_args.items() if name != FIELD}
    return replace(params, extra_args=others or None), params.extra_args[FIELD]


class Handover:
    """One engine's part in prefill and decode on separate servers, if it has one."""

    def __init__(self, config: EngineConfig) -> None:
        self._config = config.store.transfer if config.store else None
        self._signer = TicketSigner.of_cluster() if self._config else None

    def issue(self, prompt: Prompt, stores: list[str]) -> Ticket:
        assert self._signer
        return self._signer.issue(prompt, stores)

    def mark(self, prompts: list[Prompt], params: Any) -> list[MarkedPrompt]:
        """`params` are a client's, and may hold anything."""
        if self._config is None or self._signer is None:
            raise InvalidRequest(f"{FIELD} needs a server with NixlConnector in --kv-transfer-config.", FIELD)
        if not isinstance(params, Mapping):
            return [MarkedPrompt(prompt, "forged") for prompt in prompts]
        hands_over = bool(params.get("do_remote_decode"))
        fetches = bool(params.get("do_remote_prefill"))
        if (hands_over and not self._config.lends) or (fetches and not self._config.fetches):
            return [MarkedPrompt(prompt, "kv_role") for prompt in prompts]
        redeemed = self._signer.redeem(params, prompts) if fetches else [Redeemed([])] * len(prompts)
        return [
            MarkedPrompt(structs.replace(prompt, hands_over=hands_over, peer=found.stores), found.rejection)
            for prompt, found in zip(prompts, redeemed, strict=True)
        ]
