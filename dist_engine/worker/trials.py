"""Every kernel `Trial` that start-up runs on a GPU. To add one, list a function that yields it."""

import torch

from dist_engine.config.engine import EngineConfig
from dist_engine.parallel.groups import Groups
from dist_engine.parallel.layout import ParallelRank
from dist_engine.worker.deepseek_v4_proofs import compressed_attention_trials, router_trials
from dist_engine.worker.fallbacks import prove_or_fall_back
from dist_engine.worker.glm5_next_proofs import kda_trials
from dist_engine.worker.lora_proofs import lora_trials
from dist_engine.worker.mamba2_proofs import mamba2_trials
from dist_engine.worker.qwen4_exp_proofs import gated_stream_trials, ngram_trials, pool_trials, sigmoid_delta_net_trials
from dist_engine.worker.stream_proofs import stream_trials

# Each yields nothing if the config does not use its kernels.
_SOURCES = (
    compressed_attention_trials,
    gated_stream_trials,
    kda_trials,
    lora_trials,
    mamba2_trials,
    ngram_trials,
    pool_trials,
    router_trials,
    sigmoid_delta_net_trials,
    stream_trials,
)


def run_trials(config: EngineConfig, groups: Groups, device: torch.device) -> list[str]:
    """Return the lines for the start-up log. All ranks take part."""
    if config.device == "cpu":
        return []
    rank = ParallelRank.of(config, groups.tp.rank)
    trials = (trial for source in _SOURCES for trial in source(config, rank, device))
    notes = []
    for trial in trials:
        if config.deterministic:  # no reference is batch-invariant on a GPU, so a failure refuses to start
            for proof in trial.proofs:
                proof.check()
        else:
            notes += prove_or_fall_back(trial, groups, device)
    return notes
