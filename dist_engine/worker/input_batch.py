"""Each running request's fixed row in the tables on the device, and in their mirrors on the host."""

import numpy as np
import torch

from dist_engine.attention.cache import CacheMemory
from dist_engine.attention.state import DraftRollback
from dist_engine.config.engine import EngineConfig
from dist_engine.kernels.buffers import as_int64, upload
from dist_engine.parallel.cache_layout import NULL_BLOCK, cache_groups
from dist_engine.parallel.layout import TokenLayout
from dist_engine.protocol import ON_DEVICE, Admission, SchedulerOutput
from dist_engine.worker.logits_processors import Restrictions

_FROM_SAMPLING = {"seed": np.uint64, "top_k": np.int32} | dict.fromkeys(
    ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"), np.float32
)
# What asks for more than plain sampling.
_SPECIAL = ("filtered", "penalized", "restricted")
_DERIVED = dict.fromkeys(("prompt_len", "rope_offset", "logprobs", "prompt_logprobs"), np.int32)
_SETTINGS = {**_FROM_SAMPLING, **_DERIVED, **dict.fromkeys(_SPECIAL, np.bool_)}


class InputBatch:
    def __init__(self, config: EngineConfig, memory: CacheMemory, device: torch.device) -> None:
        self.device, self._memory, self._max_len = device, memory, config.max_model_len
        # Padding and warm-up use one more row, which writes nothing to the cache.
        self.spare = config.max_num_seqs
        rows, blocks = self.spare + 1, TokenLayout.of(config).blocks_for(config.max_model_len)
        # [groups, rows, blocks]. An entry that a request does not use names the null block.
        self.host_block_tables = np.zeros((len(cache_groups(config.model)), rows, blocks), dtype=np.int32)
        self.block_tables = torch.zeros(self.host_block_tables.shape, dtype=torch.int32, device=device)
        # [rows, 2]: the entry that this step reads a recurrent state from, and the one that it writes.
        self.states = np.zeros((rows, 2), dtype=np.int32)
        self.rollback: DraftRollback | None = None  # once there are states that verify drafts
        # Sampled tokens land here, so the next step can read them before the host has seen them.
        self.row_length = config.max_model_len + 1
        if device.type == "cpu":  # takes memory only where it is used
            self.tokens = torch.from_numpy(np.zeros((rows, self.row_length), dtype=np.int32))
        else:
            self.tokens = torch.zeros(rows, self.row_length, dtype=torch.int32, device=device)
        self.flat_tokens = self.tokens.view(-1)
        self.settings = np.zeros(rows, dtype=list(_SETTINGS.items()))
        self.restrictions: dict[int, Restrictions] = {}

    def update(self, step: SchedulerOutput) -> None:
        if step.admitted:
            rows = np.array([new.row for new in step.admitted])
            self.block_tables.index_fill_(1, upload(self.device, rows)[0].long(), NULL_BLOCK)
        for new in step.admitted:
            self._admit(new)
        if step.drafts or step.new_tokens:
            self._write_tokens(step)
        if step.rejected and self.rollback:
            blocks, counts = np.array(step.rejected).T
            self.rollback(self._memory.state_entries(blocks), counts)
        if step.new_blocks:
            self._set_blocks(*np.array(step.new_blocks).T)
        if self._memory.state_spec:
            self._move_states(np.array(step.moved_states, dtype=int).reshape(-1, 3))
        if step.zeroed_slabs:
            self._memory.zero_slabs(np.array(step.zeroed_slabs))
        if step.zeroed_blocks:
            groups, blocks = np.array(step.zeroed_blocks).T
            for group in set(groups.tolist()):
                self._memory.zero_blocks(group, blocks[groups == group])

    def _write_tokens(self, step: SchedulerOutput) -> None:
        new = list(step.new_tokens)
        for index, drafts in step.drafts.items():
            first = step.starts[index] + step.counts[index] - len(drafts)
            new += [(step.rows[index], first + n, draft) for n, draft in enumerate(drafts) if draft != ON_DEVICE]
        if new:
            rows, positions, tokens = np.array(new).T
            where, what = upload(self.device, as_int64(rows * self.row_length + positions), tokens)
            self.flat_tokens.index_put_((where,), what)

    def _set_blocks(self, groups: np.ndarray, rows: np.ndarray, columns: np.ndarray, blocks: np.ndarray) -> None:
        self.host_block_tables[groups, rows, columns] = entries = self._memory.table_entries(groups, blocks)
        places = np.ravel_multi_index((groups, rows, columns), self.block_tables.shape)
        where, what = upload(self.device, as_int64(places), entries)
        self.block_tables.view(-1).index_put_((where,), what)

    def _move_states(self, moves: np.ndarray) -> None:
        self.states[:, 0] = self.states[:, 1]
        self.states[moves[:, 0]] = self._memory.state_entries(moves[:, 1:])

    def _admit(self, new: Admission) -> None:
        sampling = new.sampling
        self.tokens[new.row, : len(new.tokens)] = upload(self.device, np.array(new.tokens))[0]
        restricted = bool(sampling.logit_bias or sampling.allowed_ids or (sampling.min_tokens and sampling.stop_ids))
        penalties = (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty)
        values = {name: getattr(sampling, name) for name in _FROM_SAMPLING} | {
            "prompt_len": new.prompt_len,
            "rope_offset": self._max_len if new.long_rope else 0,
            "logprobs": -1 if sampling.logprobs is None else sampling.logprobs,
            "prompt_logprobs": -1 if sampling.prompt_logprobs is None else sampling.prompt_logprobs,
            "filtered": sampling.temperature > 0 and (sampling.top_k, sampling.top_p, sampling.min_p) != (0, 1, 0),
            "penalized": penalties != (1, 0, 0),
            "restricted": restricted,
        }
        self.settings[new.row] = tuple(values[name] for name in _SETTINGS)
        self.restrictions.pop(new.row, None)
        if restricted:
            self.restrictions[new.row] = Restrictions(sampling, new.prompt_len, self.device)
