"""Vision towers. Their modules are transformers', and their weights are declared and loaded like any layer's."""

import pkgutil

from dist_engine.config.families.vision import VisionKind
from dist_engine.layers.context import BuildContext
from dist_engine.models.vision.tower import Tower
from dist_engine.transformers_lock import importing_transformers

# Named, so that a text model does not pay for importing them.
_TOWERS: dict[VisionKind, str] = {
    "qwen": "qwen:QwenTower",
    "glm": "glm:GlmTower",
    "gemma3": "gemma:Gemma3Tower",
    "gemma4": "gemma:Gemma4Tower",
    "mistral3": "mistral:Mistral3Tower",
    "kimi": "kimi:KimiTower",
    "idefics3": "idefics:Idefics3Tower",
}


def build_tower(context: BuildContext) -> Tower | None:
    """Return a tower, if any of the rank's layers takes its output."""
    vision = context.config.vision
    if vision is None or context.layers.start >= max(vision.num_deepstack, 1):
        return None
    with importing_transformers:
        return pkgutil.resolve_name(f"dist_engine.models.vision.{_TOWERS[vision.kind]}")(context, vision)
