"""The checker's bit-for-bit probes, on TRITON and at real models' widths."""

import pytest
import torch
from transformers import AutoConfig

from dist_engine.attention.checker.requirements import INVARIANCE, Requirements
from dist_engine.attention.checker.stages import check_backend
from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings

pytestmark = pytest.mark.gpu
DCP = {"tensor_parallel_size": 8, "decode_context_parallel_size": 8}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", {}),
        ("mistral", {"dtype": "float16", "kv_cache_dtype": "fp8"}),
        ("gpt_oss", DCP),
        ("gemma4_text", {}),
        ("deepseek_v3", DCP),
        ("qwen3_next", {}),
    ],
    ids=str,
)
def test_triton_is_batch_invariant(tmp_path, family, settings):
    """transformers' default sizes are those of a published model."""
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    config = resolve(Settings(model=str(tmp_path), deterministic=True, **{"dtype": "bfloat16"} | settings), "cuda")
    _, verdict = check_backend("TRITON", Requirements.of(config, 0, torch.device("cuda", 0)))
    assert not verdict.failures and INVARIANCE.what in verdict.proven
