"""Phi-3: Mistral's layers. Its config describes LongRoPE on part of each head, and the loader unstacks `qkv_proj`."""

from dist_engine.models.mistral import Mistral


class Phi3(Mistral):
    pass
