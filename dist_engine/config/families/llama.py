"""Llama 2 and 3."""

from dist_engine.config.families.common import Family, gqa_layer

LLAMA = Family("llama", "llama:Llama", lambda config, index: gqa_layer(config), 2048)
