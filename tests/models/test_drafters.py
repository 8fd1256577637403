"""A miswired drafter still gives the right tokens, only slowly. So its logits are compared with a reference."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from dist_engine.attention.backends.torch_backend import ReferenceBackend
from dist_engine.attention.planners import build_planners
from dist_engine.cache.layout import CacheLayout
from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from dist_engine.errors import Refusal
from dist_engine.layers import draft_logits
from dist_engine.layers.embedding import VocabShard
from dist_engine.models import drafter_loader
from dist_engine.models.base import FEATURES
from dist_engine.models.drafter_loader import build_drafter, drafter_bytes, load_drafter, use_cheap_head
from dist_engine.models.loader import build_model, load_weights, weight_bytes
from dist_engine.parallel.groups import Groups
from dist_engine.parallel.layout import ParallelRank
from dist_engine.protocol import Prompt, Sampling
from dist_engine.step import Admission, ScheduledRequest, SchedulerOutput
from dist_engine.worker.batch_builder import BatchBuilder
from dist_engine.worker.cache_memory import CacheMemory
from dist_engine.worker.input_batch import InputBatch
from tests.support.checkpoints import reference_logprobs
from tests.support.drafters import MTP_FAMILIES, QUALITIES, save_pair

CPU = torch.device("cpu")
WINDOWED = {"num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"], "sliding_window": 5}
WINDOWED |= {"model_type": "qwen3", "head_dim": 16, "use_sliding_window": True}
# The method, the target's family, and the other arguments of `save_pair`.
KINDS = {f"{family} MTP": ("mtp", family, {}) for family in MTP_FAMILIES} | {
    "glm_moe_dsa MTP": ("mtp", "glm_moe_dsa", {"indexer_types": None, "index_topk_pattern": "FFS"}),
    "EAGLE-3": ("eagle3", "llama", {"num_hidden_layers": 8}),
    "EAGLE-3 by outputs": ("eagle3", "llama", {"num_hidden_layers": 4, "drafter": {"features": [1, 2, 3]}}),
    "EAGLE-3 of the last output": ("eagle3", "llama", {"drafter": {"layout": "speculators", "features": [0, 1, 2]}}),
    "EAGLE-3 with an embedding": ("eagle3", "qwen3_5", {"drafter": {"own_embedding": True, "attention_bias": True}}),
    "EAGLE-3 of speculators": (
        *("eagle3", "gpt_oss"),
        {"drafter": {"layout": "speculators", "switches": {"norm_before_residual": True, "norm_before_fc": True}}},
    ),
    "EAGLE-3.1": (
        *("eagle3", "qwen3"),
        {"drafter": {"layout": "speculators", "switches": {"fc_norm": True, "norm_output": True}} | WINDOWED},
    ),
    **{
        f"{family} drafting": ("draft_model", "qwen3", {"drafter": {"family": family}})
        for family in ("phi3", "gemma4_text", "deepseek_v3", "granitemoe", "gpt_oss")
    },
}


def config_of(pair, **settings):
    speculative_config = pair.speculative_config | {"num_speculative_tokens": 2}
    keys = {"model": str(pair.target.path), "dtype": "float32", "block_size": 64, "max_model_len": 64}
    return resolve(Settings(**keys | settings, speculative_config=speculative_config), "cpu")


class Rank:
    """A target and its drafter, for one request that fits in a block of each cache group."""

    def __init__(self, config, index=0, store=None):
        rank = ParallelRank.of(config, index)
        groups = Groups.connect(config, rank, store, "127.0.0.1") if store else Groups()
        self.target = build_model(config, rank, groups, CPU)
        self.drafter = build_drafter(self.target)
        load_weights(self.target, lambda done: None)
        load_drafter(self.drafter, lambda done: None)
        self._layout, memory = CacheLayout.of(config), CacheMemory(config, rank)
        self._inputs = InputBatch(config, memory, CPU)
        attention = build_planners(config, rank, groups, ReferenceBackend(), CPU)
        caches, self._builders = memory.allocate(len(self._layout.retentions), CPU), {}
        for model in (self.target, self.drafter):
            builder = self._builders[model] = BatchBuilder(model, ReferenceBackend(), self._inputs, attention)
            builder.caches = caches

    def admit(self, tokens):
        operations = []
        for group, block in enumerate(self._layout.one_block_in_each_group()):
            operations += self._layout.retentions[group].lend_block(group, block, writer=0, reader=1)
        admission = Admission(0, Prompt.of(tokens).tokens, len(tokens), Sampling(), long_rope=False)
        self._inputs.update(SchedulerOutput(admitted=[admission], operations=operations))

    def batch(self, model, start, stop, queries=True):
        step = SchedulerOutput([ScheduledRequest(0, start, stop - start, samples=True)])
        if not queries:
            return self._builders[model].for_cache_only(step)
        return replace(self._builders[model].for_eager(step), last_layer=None, logits_rows=None)

    def features(self, length):
        self.target.forward(batch := self.batch(self.target, 0, length))
        return self.drafter.combine(batch.passed_on[FEATURES])

    def draft(self, start, stop, hidden, queries=True):
        batch = self.batch(self.drafter, start, stop, queries)
        if self.drafter.reads_hidden:
            batch.target_hidden.copy_(hidden)
        return self.drafter.forward(batch)

    @torch.inference_mode()
    def draft_logits(self, tokens, drafts, unseen):
        """As `Pair.draft_logits`, but for the first `unseen` rows, which only fill the cache."""
        self.admit([*tokens, *drafts])
        is_head = self.drafter.reads_hidden
        skipped, length = unseen + (not is_head), len(tokens) - is_head
        hidden = self.features(length) if is_head else torch.empty(length, 0)
        assert len(self.draft(0, skipped, hidden[:skipped], queries=False)) == 0
        outputs = [self.draft(skipped, length, hidden[skipped:])]
        for position in range(length, length + len(drafts)):
            outputs.append(self.draft(position, position + 1, outputs[-1][-1:]))
        return VocabShard(self.drafter.context).gather(self.drafter.head(torch.cat(outputs)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_drafters_logits_equal_the_reference_over_three_passes_alone_and_under_tp(kind, tmp_path):
    method, family, arguments = KINDS[kind]
    pair = save_pair(tmp_path, method, family, "useless", **arguments)
    tokens, drafts = pair.target.prompts(21, 2)
    wanted = pair.draft_logits(tokens, drafts)[7:]
    for tp in (1, 3):
        config, store = config_of(pair, tensor_parallel_size=tp), dist.HashStore()
        with ThreadPoolExecutor(tp) as pool:
            ranks = list(pool.map(Rank, [config] * tp, range(tp), [store] * tp))
            for logits in pool.map(lambda rank: rank.draft_logits(tokens, drafts, unseen=7), ranks):
                torch.testing.assert_close(logits, wanted, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
def test_an_mtp_layer_drafts_as_transformers_own_does_from_the_same_files(family, tmp_path):
    from transformers import AutoModelForCausalLM
    from transformers.modeling_layers import MtpModel

    pair = save_pair(tmp_path, "mtp", family, "useless")
    model = AutoModelForCausalLM.from_pretrained(pair.target.path)
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2\."]  # where it looks for the layer
    (tokens,) = pair.target.prompts(21)
    ids = torch.tensor([tokens])
    with torch.inference_mode():
        hidden = model.model(ids[:, :-1]).last_hidden_state
        inputs = ids[:, 1:], hidden, torch.ones(1, 20), torch.arange(1, 21)[None], None
        wanted = MtpModel.from_pretrained(model).eval()(*inputs)[1][0, 0]
    logits = Rank(config_of(pair)).draft_logits(tokens, [], unseen=1)[-1]
    torch.testing.assert_close(logits, wanted, atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", ["glm4_moe MTP", "EAGLE-3", "gemma4_text drafting"])
def test_a_4_bit_head_keeps_the_drafters_best_logits_and_leaves_the_targets_alone(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(drafter_loader, "_cheap_head_bytes", lambda drafter: 1)
    monkeypatch.setattr(draft_logits, "prove_weight_only", lambda *form: None)  # which refuses a CPU
    method, family, arguments = KINDS[kind]
    rank, hidden = Rank(config_of(save_pair(tmp_path, method, family, "useless", **arguments))), torch.randn(8, 48)
    targets, exact = rank.target.head(hidden), rank.drafter.head(hidden)
    use_cheap_head(rank.drafter)
    cheap = rank.drafter.head(hidden)
    assert rank.target.head(hidden).equal(targets) and not torch.allclose(cheap, exact, atol=1e-3)
    torch.testing.assert_close(tuple(cheap.max(dim=1)), tuple(exact.max(dim=1)))


@pytest.mark.parametrize(("method", "family"), [("mtp", "qwen3_5"), ("eagle3", "llama"), ("draft_model", "llama")])
def test_the_test_drafters_are_as_good_as_they_are_called(method, family, tmp_path):
    for quality, (least, most) in zip(QUALITIES, [(0.9, 1.0), (0.3, 0.8), (0.0, 0.05)], strict=True):
        pair = save_pair(tmp_path / quality, method, family, quality)
        (tokens,) = pair.target.prompts(200)
        wanted = reference_logprobs(pair.target.model, tokens)[1:].argmax(1)
        assert least <= (pair.draft_logits(tokens).argmax(1) == wanted).float().mean() <= most, quality


@pytest.mark.parametrize("kind", ["qwen3_5_moe MTP", "EAGLE-3 of speculators", "phi3 drafting"])
def test_the_bytes_that_are_counted_without_the_files_are_those_that_are_loaded(kind, tmp_path):
    method, family, arguments = KINDS[kind]
    config = config_of(save_pair(tmp_path, method, family, "useless", **arguments))
    loaded, rank = Rank(config), ParallelRank.of(config, 0)
    assert 0 < drafter_bytes(config, rank) == loaded.drafter.context.weights.bytes
    assert weight_bytes(config, rank) == loaded.target.context.weights.bytes


@pytest.mark.parametrize(
    ("kind", "tensor", "value", "said"),
    [
        ("qwen3_next MTP", "mtp.fc.weight", None, "The MTP layer in .* mtp.fc.weight is missing"),
        ("EAGLE-3", "d2t", None, "The drafter .* no tensor d2t of 263 ids"),
        ("EAGLE-3", "d2t", torch.full([263], 39), "d2t does not name 263 different ids below 301"),
        ("EAGLE-3", "fc.weight", torch.zeros(48, 96), r"fc.weight has shape \[48, 96\] in place of \[48, 144\]"),
    ],
)
def test_a_drafter_with_wrong_tensors_is_refused_before_any_weights_load(kind, tensor, value, said, tmp_path):
    method, family, arguments = KINDS[kind]
    config = config_of(save_pair(tmp_path, method, family, "useless", **arguments))
    path = config.speculation.files.find("model.safetensors")
    save_file({name: x for name, x in (load_file(path) | {tensor: value}).items() if x is not None}, path)
    with pytest.raises(Refusal, match=said):
        build_drafter(build_model(config, ParallelRank.of(config, 0), Groups(), CPU))
