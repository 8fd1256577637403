"""Reads --enable-eplb and --eplb-config: expert-parallel load balancing (EPLB)."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from dist_engine.config.model import ModelSpec
from dist_engine.config.settings import Settings
from dist_engine.errors import Refusal

FLAG = "--eplb-config"
# Of one expert. It has many divisors, so that its copies can take equal turns.
MAX_COPIES = 120
_Steps = Annotated[int, Meta(ge=1, lt=2**31)]
_IGNORED = {
    "log_balancedness": "/status and /metrics always have the imbalance",
    "log_balancedness_interval": "/status and /metrics always have the imbalance",
    "use_async": "one layer's experts move between two steps",
    "communicator": "experts move through the ranks' own groups",
}


class EplbConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """vLLM's fields, with its defaults."""

    window_size: _Steps = 1000  # the last steps, whose load decides a placement
    step_interval: _Steps = 3000  # from one placement to the next
    num_redundant_experts: Annotated[int, Meta(ge=0)] = 0  # further slots in each layer, for copies of busy experts
    policy: Literal["default"] = "default"
    log_balancedness: bool | None = None
    log_balancedness_interval: int | None = None
    use_async: bool | None = None
    communicator: str | None = None

    @property
    def notes(self) -> list[str]:
        given = [name for name in _IGNORED if getattr(self, name) is not None]
        return [
            f"Experts are placed anew every {self.step_interval} steps, by the load of the last {self.window_size}, "
            f"with {self.num_redundant_experts} redundant ones in each layer",
            *(f"{FLAG}.{name} changes nothing here: {_IGNORED[name]}" for name in given),
        ]


def read_eplb(settings: Settings, model: ModelSpec) -> EplbConfig | None:
    """Return how experts are balanced, or None if they stay where they are loaded."""
    try:
        config = msgspec.convert(settings.eplb_config or {}, EplbConfig)
    except msgspec.ValidationError as error:
        fields = ", ".join(EplbConfig.__struct_fields__)
        raise Refusal(f"{FLAG} is not valid: {error}. Its fields are: {fields}.") from None
    if not settings.enable_eplb:
        if config.num_redundant_experts:
            raise Refusal(f"{FLAG}.num_redundant_experts needs --enable-eplb. Add that, or drop this.")
        return None
    ranks = settings.ep_size
    if ranks == 1:
        raise Refusal(
            "--enable-eplb moves experts between ranks. Add --enable-expert-parallel with several ranks, or drop it."
        )
    for num_experts in {layer.moe.count for layer in model.layers if layer.moe}:
        fewest = max(ranks - num_experts, 0)  # so that every rank has a slot
        most = num_experts * (min(ranks, MAX_COPIES) - 1)
        if not fewest <= config.num_redundant_experts <= most:
            raise Refusal(
                f"{FLAG}.num_redundant_experts cannot be {config.num_redundant_experts}, with {num_experts} experts "
                f"on {ranks} ranks. Use {fewest} to {most}."
            )
    return config
