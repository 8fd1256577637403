"""GLM-5.3-Flash: KDA in three layers of four, and in the fourth GLM-5's sparse MLA with no RoPE and pooled keys.

The experts are DeepSeek-V3's. The output head reads the mean of the residual streams.
"""

from typing import ClassVar

from dist_engine.layers.recurrent.kda import KimiDeltaAttention
from dist_engine.models.base import Renames
from dist_engine.models.hyper_connected import HyperConnected
from dist_engine.models.llama import Block


class Glm5Next(HyperConnected):
    renames: ClassVar[Renames] = (*HyperConnected.renames, (r"\.forget_gate\.", "."))

    def build_attention(self, name: str, index: int) -> Block:
        if self.context.model.layers[index].recurrence:
            return KimiDeltaAttention(self.context, name, index)
        return super().build_attention(name, index)
