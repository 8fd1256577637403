"""Llama 2 and 3."""

from dist_engine.config.families.common import Family, MultimodalFamily, gqa_layer

LLAMA = Family(
    model_type="llama",
    implementation="llama:Llama",
    read_layer=lambda config, index: gqa_layer(config),
    max_positions=2048,
)
IDEFICS3 = MultimodalFamily("idefics3", (LLAMA,))  # as SmolVLM is
