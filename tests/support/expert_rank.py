"""Runs one rank of an expert group on meta tensors, with a Hopper GPU's kernels, and prints JSON of what it took.

    python -m tests.support.expert_rank MODEL DP [TP]

That is the bytes of its tensors in start-up's largest steps and in steps that take rounds, the estimate of those, and
the expert kernels that start-up left out. The model keeps its first five layers, and nothing is sampled.
"""

import json
import sys
from unittest import mock

import numpy as np
import torch
from msgspec import structs

from dist_engine.attention.backends.triton_backend import TritonBackend
from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from dist_engine.layers.moe import experts
from dist_engine.parallel.exchange import ExpertExchange
from dist_engine.parallel.groups import Group, Groups
from dist_engine.parallel.layout import ParallelRank
from dist_engine.step import StepSize
from dist_engine.worker.memory import estimate_working_bytes
from dist_engine.worker.worker import Worker
from tests.support.late_kernels import as_on_hopper
from tests.support.peak_memory import PeakMemory

META = torch.device("meta")


class Silent:
    """A communicator whose collectives do nothing."""

    def __getattr__(self, name):
        return lambda *arguments: None


def with_counts(count):
    """Meta tensors have no values, so `count(tokens)` gives the exchange's counts."""

    def exchange_counts(exchange, ids):
        counts = count(len(ids))
        return counts, [torch.empty(int(sent), dtype=torch.int64, device=META) for sent in counts[0]]

    return mock.patch.object(ExpertExchange, "_exchange_counts", exchange_counts)


@torch.inference_mode()
def main(model, dp, tp=1):
    layout = {"data_parallel_size": dp, "tensor_parallel_size": tp, "enable_expert_parallel": True}
    settings = Settings(model=model, load_format="dummy", hf_overrides={"num_hidden_layers": 5}, **layout)
    config = resolve(settings, "cuda").for_offline()
    rank = ParallelRank.of(config, 0)
    groups = Groups(tp=Group(0, range(tp), Silent()), dp=Group(0, range(dp), Silent()))
    groups.dp.max_slot_tokens = 8
    device = mock.Mock(is_gpu=True, torch=META, end_profile=lambda: (0, 0))
    in_fp8 = mock.patch.object(experts, "may_exchange_fp8", lambda config, device: True)
    with as_on_hopper() as variants, in_fp8, PeakMemory() as memory:
        worker = Worker(config, rank, groups, device, TritonBackend())
        worker.runner.allocate_cache(0)
        worker.runner.sample = mock.Mock()
        weight_bytes = worker.runner.model.context.weights.bytes
        with with_counts(lambda tokens: tokens * np.eye(dp, dtype=int)):
            worker.profile()
        at_start_up = memory.peak - weight_bytes
        warmed_up = set(variants)

        steps = worker.warm_up.steps
        memory.peak = 0
        with with_counts(lambda tokens: tokens * (np.add.outer(range(dp), range(dp)) % dp < 8)):
            worker.runner.forward(steps.fullest(), alone=True)
        in_rounds = memory.peak - weight_bytes

        beside_a_prefill = structs.replace(steps.step([1]), across_dp=[StepSize(steps.max_tokens, False)] * dp)
        for arriving in (1, 2, 3, 7, 9, 20, 40, 70, 130, 260, 520, 1100, 3000):
            with with_counts(lambda tokens, arriving=arriving: arriving * np.eye(dp, k=-1, dtype=int)):
                worker.runner.forward(beside_a_prefill, alone=True)
    result = {"at_start_up": at_start_up, "in_rounds": in_rounds, "estimate": estimate_working_bytes(config, rank)}
    print(json.dumps(result | {"late": [str(variant) for variant in variants - warmed_up]}))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
