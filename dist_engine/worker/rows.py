"""Each running request's fixed row in the tables on the device, and in their mirrors on the host."""

import numpy as np
import torch

from dist_engine.config.engine import EngineConfig
from dist_engine.kernels.staging import Staging
from dist_engine.parallel.layout import TokenLayout
from dist_engine.protocol import StepPlan
from dist_engine.worker.adjustments import Restrictions

# What asks for more than a plain draw.
SPECIAL = ("filtered", "penalized", "restricted")
_SETTINGS = np.dtype(
    [
        ("seed", np.uint64),
        *[(name, np.int32) for name in ("prompt_len", "rope_offset", "top_k", "logprobs", "prompt_logprobs")],
        *[(name, np.float32) for name in ("temperature", "top_p", "min_p", "repetition", "presence", "frequency")],
        *[(name, np.bool_) for name in SPECIAL],
    ]
)


class Rows:
    def __init__(self, config: EngineConfig, device: torch.device) -> None:
        self._device, self._max_len = device, config.max_model_len
        # Padding and warm-up use one more row, which writes nothing to the cache.
        self.spare = config.max_num_seqs
        count, blocks = self.spare + 1, TokenLayout.of(config).blocks_for(config.max_model_len)
        self.host_block_tables = np.zeros((count, blocks), dtype=np.int32)
        self.block_tables = torch.zeros(count, blocks, dtype=torch.int32, device=device)
        # Sampled tokens land here, so the next step can read them before the host has seen them.
        shape = (count, config.max_model_len + 1)
        if device.type == "cpu":
            self.tokens = torch.from_numpy(np.zeros(shape, dtype=np.int32))  # takes memory only where it is used
        else:
            self.tokens = torch.zeros(shape, dtype=torch.int32, device=device)
        self.settings = np.zeros(count, dtype=_SETTINGS)
        self.restrictions: dict[int, Restrictions] = {}

    def update(self, plan: StepPlan) -> None:
        staging = Staging(self._device)
        for new in plan.admitted:
            self.tokens[new.row, : len(new.tokens)] = staging.upload(np.array(new.tokens))[0]
            wish = new.sampling
            penalties = (wish.repetition_penalty, wish.presence_penalty, wish.frequency_penalty)
            self.settings[new.row] = (
                *(wish.seed, new.prompt_len, new.long_rope * self._max_len, wish.top_k),
                *(-1 if count is None else count for count in (wish.logprobs, wish.prompt_logprobs)),
                *(wish.temperature, wish.top_p, wish.min_p, *penalties),
                wish.temperature > 0 and (wish.top_k, wish.top_p, wish.min_p) != (0, 1, 0),
                penalties != (1, 0, 0),
                restricted := bool(wish.logit_bias or wish.allowed_ids or (wish.min_tokens and wish.stop_ids)),
            )
            self.restrictions.pop(new.row, None)
            if restricted:
                self.restrictions[new.row] = Restrictions(wish, new.prompt_len, staging)
        if plan.new_blocks:
            rows, places, blocks = np.array(plan.new_blocks).T
            self.host_block_tables[rows, places] = blocks
            where, what = staging.upload(rows * self.block_tables.shape[1] + places, blocks)
            self.block_tables.view(-1).index_put_((where,), what)
