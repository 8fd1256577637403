"""A mixture of experts (MoE): the router, a dispatcher, the routed experts, and a shared expert beside them."""

from dist_engine.layers.moe.experts import FusedMoE
from dist_engine.layers.moe.router import Router
from dist_engine.layers.moe.shared import SharedExpertMoE

__all__ = ["FusedMoE", "Router", "SharedExpertMoE"]
