"""Multi-token prediction (MTP): one more layer of the target's family, with the target's embedding and output head.

Its input is a projection of the normalised embedding and the normalised hidden states, side by side.
"""

from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from dist_engine.config.model import ModelSpec
from dist_engine.layers.context import BuildContext
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.gated_streams import GatedConnection
from dist_engine.layers.linear import ReplicatedLinear
from dist_engine.layers.norm import RMSNorm
from dist_engine.layers.residual import ResidualStream
from dist_engine.layers.streams import HyperConnection
from dist_engine.models.base import Layer, Model, Renames
from dist_engine.models.deepseek import Deepseek
from dist_engine.models.deepseek_v4 import DeepseekV4
from dist_engine.models.drafter import DraftHead
from dist_engine.models.glm4_moe import Glm4Moe
from dist_engine.models.llama import Llama, LlamaLayer
from dist_engine.models.nemotron_h import NemotronH
from dist_engine.models.qwen3_5 import Qwen35
from dist_engine.models.qwen4_exp import Qwen4Exp


class MtpNames(NamedTuple):
    """Where a family's checkpoints keep each part."""

    embedding_norm: str
    hidden_norm: str
    projection: str
    layer: str
    norm: str


class Mtp(DraftHead, Llama):
    """A subclass also inherits from a family, which builds the layer."""

    def __init__(self, context: BuildContext, target: Model) -> None:
        super().__init__(context, target)
        names = self.names(context.model)
        hidden_size = context.model.hidden_size
        self.embed_tokens = self.target_embedding()
        self.lm_head = target.lm_head.without_adapters()
        self.embedding_norm = RMSNorm(context, names.embedding_norm, offset=self.norm_offset)
        self.hidden_norm = RMSNorm(context, names.hidden_norm, offset=self.norm_offset)
        self.projection = ReplicatedLinear(context, names.projection, 2 * hidden_size, hidden_size)
        self.layers = [self.build_layer(names.layer, context.layers.start)]
        self.norm = RMSNorm(context, names.norm, offset=self.norm_offset)

    @staticmethod
    @abstractmethod
    def names(model: ModelSpec) -> MtpNames: ...

    @classmethod
    def owns(cls, name: str, model: ModelSpec) -> bool:
        prefixes = tuple(f"{part}." for part in cls.names(model))
        copies_the_target = ".embed_tokens." in name or ".shared_head.head." in name
        return name.startswith(prefixes) and not copies_the_target

    def begin(self, batch: ForwardBatch) -> ResidualStream:
        assert batch.target_hidden is not None
        embeddings = self.embedding_norm(self.embed_tokens(batch.token_ids))
        hidden = self.hidden_norm(batch.target_hidden)
        return self.stream(self.projection(torch.cat([embeddings, hidden], dim=1)))

    def head(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden)


class DeepseekMtp(Mtp, Deepseek):
    @staticmethod
    def names(model: ModelSpec) -> MtpNames:
        layer = f"model.layers.{model.first_layer}"
        return MtpNames(
            embedding_norm=f"{layer}.enorm",
            hidden_norm=f"{layer}.hnorm",
            projection=f"{layer}.eh_proj",
            layer=layer,
            norm=f"{layer}.shared_head.norm",
        )


class Glm4MoeMtp(DeepseekMtp, Glm4Moe):
    pass


class StreamsMtp(DraftHead):
    """Continues each of its target's residual streams. So its passes return streams, which its `head` collapses."""

    enorm: RMSNorm
    hnorm: RMSNorm  # as wide as one stream, or as all together
    e_proj: ReplicatedLinear
    h_proj: ReplicatedLinear

    def __init__(self, context: BuildContext, target: Model) -> None:
        super().__init__(context, target)
        self.embed_tokens = self.target_embedding()
        self.lm_head = target.lm_head.without_adapters()

    def begin(self, batch: ForwardBatch) -> ResidualStream:
        assert batch.target_hidden is not None
        model = self.context.model
        embeddings = self.e_proj(self.enorm(self.embed_tokens(batch.token_ids)))
        normalized = self.hnorm(batch.target_hidden.view(-1, len(self.hnorm.weight)))
        streams = self.h_proj(normalized.view(-1, model.hidden_size))
        by_token = streams.view(len(embeddings), model.num_streams, -1)
        return self.stream((by_token + embeddings.unsqueeze(1)).flatten(1))

    def output(self, stream: ResidualStream) -> Tensor:
        return stream.hidden


class DeepseekV4Mtp(StreamsMtp, DeepseekV4):
    renames: ClassVar[Renames] = (*DeepseekV4.renames, (r"^model\.mtp\.", "mtp."))

    def __init__(self, context: BuildContext, target: Model) -> None:
        super().__init__(context, target)
        hidden_size = context.model.hidden_size
        self.enorm = RMSNorm(context, "mtp.0.enorm")
        self.hnorm = RMSNorm(context, "mtp.0.hnorm")
        self.e_proj = ReplicatedLinear(context, "mtp.0.e_proj", hidden_size, hidden_size)
        self.h_proj = ReplicatedLinear(context, "mtp.0.h_proj", hidden_size, hidden_size)
        self.layers = [self.build_layer("mtp.0", context.layers.start)]
        self.hc_head = HyperConnection(context, "mtp.0.hc_head", only_reads=True)
        self.norm = RMSNorm(context, "mtp.0.norm")

    @classmethod
    def owns(cls, name: str, model: ModelSpec) -> bool:
        copies_the_target = name.startswith(("mtp.0.emb.", "mtp.0.head."))
        return name.startswith("mtp.0.") and not copies_the_target

    def write_cache(self, stream: Any, batch: ForwardBatch) -> None:
        layer: Any = self.layers[-1]
        layer.self_attn(stream.read(layer.attn_hc, layer.input_layernorm), batch)

    def head(self, hidden: Tensor) -> Tensor:
        return self.lm_head(self.norm(self.hc_head(hidden).block_input))


class Qwen4ExpMtp(StreamsMtp, Qwen4Exp):
    renames: ClassVar[Renames] = ((r"^model\.mtp\.", "mtp."),)

    def __init__(self, context: BuildContext, target: Model) -> None:
        super().__init__(context, target)
        model = context.model
        self.enorm = RMSNorm(context, "mtp.pre_fc_norm_embedding", offset=self.norm_offset)
        # As in vLLM. transformers takes each stream on its own.
        self.hnorm = RMSNorm(context, "mtp.pre_fc_norm_hidden", model.residual_size, offset=self.norm_offset)
        self.e_proj = ReplicatedLinear(context, "mtp.fc_embedding", model.hidden_size, model.hidden_size)
        self.h_proj = ReplicatedLinear(context, "mtp.fc_hidden", model.hidden_size, model.hidden_size)
        self.layers = [self.build_layer("mtp.layers.0", context.layers.start)]
        self.mixer = GatedConnection(context, "mtp.hyper_connection_mixer", writes=False)

    @classmethod
    def owns(cls, name: str, model: ModelSpec) -> bool:
        return name.startswith(("mtp.pre_fc_norm_", "mtp.fc_", "mtp.layers.0.", "mtp.hyper_connection_mixer."))

    def write_cache(self, stream: Any, batch: ForwardBatch) -> None:
        layer: Any = self.layers[-1]
        layer.self_attn(stream.read(layer.attn_connection), batch)

    def head(self, hidden: Tensor) -> Tensor:
        return self.lm_head(self.stream(hidden).read(self.mixer))


class Qwen35Mtp(Mtp, Qwen35):
    """Qwen3-Next's is the same, since the two differ only in their delta nets."""

    renames: ClassVar[Renames] = ((r"^model\.mtp\.", "mtp."),)

    @staticmethod
    def names(model: ModelSpec) -> MtpNames:
        return MtpNames(
            embedding_norm="mtp.pre_fc_norm_embedding",
            hidden_norm="mtp.pre_fc_norm_hidden",
            projection="mtp.fc",
            layer="mtp.layers.0",
            norm="mtp.norm",
        )


class NemotronHMtp(Mtp, NemotronH):
    """It is saved as two layers, attention and then experts, which here are the two halves of one."""

    renames: ClassVar[Renames] = (
        (r"^model\.mtp\.", "mtp."),
        (r"^mtp\.layers\.0\.norm\.", "mtp.layers.input_layernorm."),
        (r"^mtp\.layers\.1\.norm\.", "mtp.layers.post_attention_layernorm."),
    )

    @staticmethod
    def names(model: ModelSpec) -> MtpNames:
        return MtpNames(
            embedding_norm="mtp.layers.0.enorm",
            hidden_norm="mtp.layers.0.hnorm",
            projection="mtp.layers.0.eh_proj",
            layer="mtp.layers",
            norm="mtp.layers.1.final_layernorm",
        )

    def build_layer(self, name: str, index: int) -> Layer:
        self_attn = self.build_attention(f"{name}.0.mixer", index)
        mlp = self.build_mlp(f"{name}.1.mixer", index)
        return LlamaLayer(self.context, name, self_attn, mlp, self.norm_offset)
