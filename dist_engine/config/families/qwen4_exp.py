"""Qwen3.8-Flash-Next: Qwen3.5's layers with sparse attention, several residual streams and n-gram embeddings."""

from msgspec import structs

from dist_engine.config.families import qwen3_5
from dist_engine.config.families.common import Family, MtpHead, MultimodalFamily
from dist_engine.config.hf_config import Json, not_obeyed
from dist_engine.config.model import IndexerSpec, LayerSpec, ModelSpec, StreamsSpec
from dist_engine.config.ngrams import NgramSpec, TableFormat
from dist_engine.config.quantization import NVFP4, Fp8Format
from dist_engine.config.quantization_config import read_quantization
from dist_engine.errors import Refusal

_TABLE_FORMATS: dict[str, TableFormat] = {"float8_e4m3fn": "fp8", "nvfp4": "nvfp4"}


def _respelled(config: Json) -> Json:
    """The published file calls its sparse layers full."""
    listed = config.get("layer_types") or ()
    return config | {"layer_types": ["indexed_attention" if kind == "full_attention" else kind for kind in listed]}


def _with_indexer(config: Json, layer: LayerSpec) -> LayerSpec:
    budget = config["indexer_budget"]
    pool_size = config["indexer_compress_ratio"]
    if pool_size < 2 or budget < 1 or budget % pool_size:
        raise Refusal("config.json's indexer_compress_ratio must be above 1, and divide indexer_budget.")
    indexer = IndexerSpec(
        num_heads=config["indexer_n_heads"],
        head_dim=config["indexer_head_dim"],
        top_k=budget // pool_size,
        rope=layer.rope,
        pool_size=pool_size,
        pools_by_mean=True,
    )
    if indexer.num_heads < 1 or not 0 < layer.rope.dim <= indexer.head_dim:
        raise Refusal("config.json's indexer needs a head or more, and an indexer_head_dim that holds RoPE's columns.")
    unfinished_pool = pool_size - 1
    attention = structs.replace(layer.attention, top_k=budget + unfinished_pool)
    return structs.replace(layer, attention=attention, indexer=indexer)


def _table_format(config: Json, index: int) -> TableFormat:
    named = config.get("ple_embedding_dtype")
    if named:
        if named not in _TABLE_FORMATS:
            raise not_obeyed("ple_embedding_dtype", named)
        return _TABLE_FORMATS[named]
    quantization = read_quantization(config.get("quantization_config"))
    first_shard = f"model.layers.{index}.ple.ple_embedding.ngram_embedding.shard_0"
    saved_as = quantization.format_of(first_shard) if quantization else None
    return "fp8" if isinstance(saved_as, Fp8Format) else "floats"


def _ngrams(config: Json, index: int) -> NgramSpec | None:
    layer_ids = sorted(set(config.get("ple_layer_ids") or ()))  # which count from 1
    if index + 1 not in layer_ids:
        return None
    end_ids = config["eos_token_id"]
    width = config.get("ple_embed_dim") or config["hidden_size"]
    num_heads = (config["ngram_size"] - 1) * config["heads_per_ngram"]
    if config["ngram_size"] < 2 or num_heads < 1 or width % num_heads or config["ple_conv_kernel_size"] < 2:
        raise Refusal(
            "config.json's n-grams need an ngram_size and a ple_conv_kernel_size above 1, "
            "and a ple_embed_dim that their heads divide."
        )
    spec = NgramSpec(
        order=config["ngram_size"],
        heads_per_order=config["heads_per_ngram"],
        head_dim=width // num_heads,
        min_head_rows=config["ngram_vocab_size_base"],
        row_multiple=config["make_ngram_vocab_size_divisible_by"],
        index=layer_ids.index(index + 1),
        seed=config["seed"],
        end_of_text=end_ids[0] if isinstance(end_ids, list) else end_ids,
        conv_taps=config["ple_conv_kernel_size"],
        conv_channels=config["hc_count"] * config["hidden_size"],
        table_format=_table_format(config, index),
    )
    if spec.row_multiple < 1 or (spec.table_format == "nvfp4" and spec.head_dim % NVFP4.group):
        raise Refusal("config.json's n-gram table needs a divisor of 1 or more, and in NVFP4 rows of whole groups.")
    return spec


def _layer(config: Json, index: int) -> LayerSpec:
    layer = structs.replace(qwen3_5.moe_layer(config, index), ngrams=_ngrams(config, index))
    if layer.recurrence is None:
        return _with_indexer(config, layer)
    recurrence = structs.replace(layer.recurrence, has_sigmoid_gate=config.get("output_gate_type") == "sigmoid")
    return structs.replace(layer, recurrence=recurrence)


def _extras(config: Json) -> Json:
    streams = StreamsSpec(count=config["hc_count"], gate_rank=config["hc_lowrank"])
    if streams.count < 2 or streams.gate_rank < 1:
        raise Refusal("config.json's hc_count must be above 1, and its hc_lowrank above 0.")
    for layer_id in config.get("ple_layer_ids") or ():
        if not 1 <= layer_id <= config["num_hidden_layers"] or _layer(config, layer_id - 1).attends:
            raise Refusal(f"config.json's ple_layer_ids has {layer_id}, which is no delta net layer, counted from 1.")
    return {"streams": streams}


def _mtp_head(config: Json, target: ModelSpec) -> ModelSpec:
    """A layer of sparse attention, on the target's streams."""
    source_layer = (config.get("mtp") or {}).get("mtp_use_hidden_state_from_layer")
    if source_layer is not None:
        raise not_obeyed("mtp.mtp_use_hidden_state_from_layer", source_layer)
    return structs.replace(target, layers=(next(layer for layer in target.layers if layer.indexer),))


TEXT = Family(
    model_type="qwen4_exp_text",
    implementation="qwen4_exp:Qwen4Exp",
    mtp=MtpHead("mtp:Qwen4ExpMtp", _mtp_head, count_key="mtp_num_hidden_layers"),
    supports_lora=False,
    nondeterministic_part="residual streams and sparse attention",
    read_layer=_layer,
    max_positions=32768,
    defaults={
        **qwen3_5.MOE_TEXT.defaults,
        "partial_rotary_factor": 1.0,
        "hc_count": 4,
        "hc_lowrank": 320,
        "ngram_size": 3,
        "heads_per_ngram": 8,
        "ngram_vocab_size_base": 20_000_000,
        "make_ngram_vocab_size_divisible_by": 128,
        "ple_conv_kernel_size": 4,
        "seed": 1234,
    },
    fixed={
        **qwen3_5.MOE_TEXT.fixed,
        "norm_topk_prob": None,
        "output_gate_type": ("silu", "swish", "sigmoid"),
        "indexer_kv_heads": (1,),
    },
    extras=_extras,
    respelled=_respelled,
)
QWEN4_EXP = MultimodalFamily("qwen4_exp", (TEXT,))
