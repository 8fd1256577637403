"""Under `--deterministic`: the checker, and the layers that have a cache."""

from dataclasses import replace

import pytest

from dist_engine.attention import TorchBackend
from dist_engine.attention.backends.torch_backend import ReferenceBackend
from dist_engine.kernels import registry as kernels
from tests.attention.test_checker import refusal_of
from tests.support.engines import assert_equal_to_reference, generate, start

pytestmark = pytest.mark.usefixtures("without_interpreter")


class Inherits(TorchBackend):
    pass


class OnlyClaims(ReferenceBackend):
    def plan(self, batch, **options):
        return super().plan(replace(batch, layer=replace(batch.layer, batch_invariant=False)))


class Nudged(ReferenceBackend):
    """Off in its last bits on one route."""

    def attend(self, q, cache, plan, *, return_lse=False):
        out, lse = super().attend(q, cache, plan, return_lse=return_lse)
        return out * (1 + 2**-22 * self.takes(plan.batch)), lse


class InPrefill(Nudged):
    def takes(self, batch):
        return batch.host_query_lens.max() > 1


class InMixedSteps(Nudged):
    def takes(self, batch):
        return 0 < batch.num_decodes < batch.num_requests


class ByBlock(Nudged):
    def takes(self, batch):
        return bool(batch.block_table[-1, 0] > batch.block_table[-1, 1])


class WithOneHead(Nudged):
    def takes(self, batch):
        return batch.layer.num_heads == 1


@pytest.mark.parametrize(
    ("backend", "cause"),
    [
        (Inherits, "declares no `batch_invariant`"),
        (OnlyClaims, "have other bits"),
        (InPrefill, "in a prefill"),
        (InMixedSteps, "beside other requests"),
        (ByBlock, "in other blocks"),
        (WithOneHead, "on a rank with one head"),
    ],
    ids=lambda each: getattr(each, "__name__", each),
)
def test_a_backend_that_is_not_batch_invariant_is_refused_with_a_hint(tiny, backend, cause):
    refusal = refusal_of(tiny(), attention_backend=f"{__name__}:{backend.__name__}", deterministic=True)
    assert "batch invariance, needed by --deterministic" in refusal and cause in refusal, refusal
    assert "use --attention-backend TORCH" in refusal and refusal.endswith("or drop --deterministic.")


def test_sparse_attention_is_refused(tiny):
    assert "--deterministic cannot run this model's sparse" in refusal_of(tiny("deepseek_v32"), deterministic=True)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(lambda out: out * (1 + 2**-22 * (len(out) == 1)), "other bits in decodes"), (lambda out: -out, "relative error")],
    ids=["by step", "wrong"],
)
def test_a_fault_in_the_recurrent_delta_net_is_refused(tiny, monkeypatch, spoil, cause):
    right = kernels.recurrent_delta_net
    monkeypatch.setattr(kernels, "recurrent_delta_net", lambda *arguments: spoil(right(*arguments)))
    refusal = refusal_of(tiny("qwen3_5"), deterministic=True)
    assert "the recurrent delta net, needed by --deterministic" in refusal and cause in refusal, refusal


@pytest.mark.parametrize(
    ("family", "layout"),
    [("deepseek_v3", {}), ("qwen3_5", {}), ("gpt_oss", {"tp": 2, "dcp": 2}), ("minimax_m2", {"tp": 3})],
    ids=str,
)
def test_the_forms_that_the_flag_picks_equal_transformers(tiny, family, layout):
    model = tiny(family)
    with start(model, deterministic=True, max_num_batched_tokens=32, max_model_len=64, **layout) as llm:
        assert_equal_to_reference(model, generate(llm, model.prompts(3, 40)))


@pytest.mark.parametrize(
    ("family", "settings", "change"),
    [
        ("gpt_oss", {"tp": 3, "dcp": 3, "block_size": 4, "kv_cache_dtype": "fp8"}, {}),
        ("deepseek_v3", {"tp": 2, "dcp": 2}, {}),
        ("minimax_m2", {}, {"tp": 4}),
        ("qwen3_next", {}, {"tp": 2}),
    ],
    ids=str,
)
def test_a_reply_has_the_bits_of_its_tokens_as_a_prompt(tiny, family, settings, change):
    """In float32, where no rounding to 16 bits hides a sum in another order."""
    model, settings = tiny(family), settings | {"deterministic": True, "max_model_len": 64}
    prompt, *others = model.prompts(21, 5, 30)
    with start(model, **settings) as llm:
        (reply,) = generate(llm, [prompt])[0].outputs
    with start(model, max_num_batched_tokens=19, **settings | change) as llm:
        scored = generate(llm, [*others, prompt + reply.token_ids], max_tokens=2, prompt_logprobs=5)[-1]
    assert scored.prompt_logprobs[len(prompt) :] == reply.logprobs
