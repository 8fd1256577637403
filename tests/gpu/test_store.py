"""Copies between a GPU's cache and pinned host memory, beside running steps."""

import pytest

from tests.support.engines import assert_equal_to_reference, generate, start_on_gpu
from tests.support.stores import await_settled, cached, on_disk

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "deepseek_v32", "deepseek_v4", "qwen3_5"])
def test_one_layout_reads_what_another_saved(tiny, tmp_path, family):
    model = tiny(family)
    prompts = model.prompts(203, 100)
    with start_on_gpu(model, tp=2, dcp=2, **on_disk(tmp_path)) as llm:
        generate(llm, prompts)
        await_settled(llm)
    with start_on_gpu(model, **on_disk(tmp_path)) as llm:
        results = generate(llm, [*prompts, *model.prompts(50, seed=1)])
    assert cached(results)[0] == 192
    assert_equal_to_reference(model, results)
