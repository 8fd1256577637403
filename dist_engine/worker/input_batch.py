"""Each running request's fixed row in the tables on the device, and in their mirrors on the host."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from dist_engine.attention.cache import CacheMemory
from dist_engine.attention.contract import unroll
from dist_engine.attention.state import DraftRollback
from dist_engine.buffers import as_int64, upload
from dist_engine.config.engine import EngineConfig
from dist_engine.parallel.cache_layout import NULL_BLOCK, cache_groups
from dist_engine.parallel.layout import TokenLayout
from dist_engine.protocol import ON_DEVICE
from dist_engine.step import (
    Admission,
    CacheOperation,
    MoveState,
    RollBackState,
    ScheduledRequest,
    SchedulerOutput,
    SetBlocks,
    ZeroBlocks,
    ZeroSlabs,
)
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
        self._has_stages = config.pp > 1
        # Padding and warm-up use one more row, which writes nothing to the cache.
        self.dummy_row = config.max_num_seqs
        rows, blocks = self.dummy_row + 1, TokenLayout.of(config).blocks_for(config.max_model_len)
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
        """Bring the tables and the cache to where the step's forward pass needs them."""
        if step.admitted:
            rows = np.array([new.row for new in step.admitted])
            self.block_tables.index_fill_(1, upload(self.device, rows)[0].long(), NULL_BLOCK)
        for new in step.admitted:
            self._admit(new)
        if step.verifying or self._has_stages:
            self._write_tokens(step.requests)
        if self._memory.state_spec:
            self.states[:, 0] = self.states[:, 1]
        if step.operations:
            self._apply(step.operations)

    def _write_tokens(self, requests: list[ScheduledRequest]) -> None:
        """Write the tokens that this rank has neither been given at an admission nor sampled itself."""
        offsets = []
        tokens = []
        for request in requests:
            first_draft = request.row * self.row_length + request.end - request.num_drafts
            if request.last_token is not None:
                offsets.append(first_draft - 1)
                tokens.append(request.last_token)
            for offset, draft in enumerate(request.drafts or (), start=first_draft):
                if draft != ON_DEVICE:
                    offsets.append(offset)
                    tokens.append(draft)
        if tokens:
            where, what = upload(self.device, as_int64(np.array(offsets)), np.array(tokens))
            self.flat_tokens.index_put_((where,), what)

    def _apply(self, operations: list[CacheOperation]) -> None:
        """Apply all operations of a kind together, so that each kind costs one upload."""
        by_kind: defaultdict[type, list[Any]] = defaultdict(list)
        for operation in operations:
            by_kind[type(operation)].append(operation)
        appliers: dict[type, Callable[[list[Any]], None]] = {
            RollBackState: self._roll_back_states,
            SetBlocks: self._set_blocks,
            MoveState: self._move_states,
            ZeroSlabs: self._zero_slabs,
            ZeroBlocks: self._zero_blocks,
        }
        for kind, apply in appliers.items():
            if kind in by_kind:
                apply(by_kind[kind])

    def _roll_back_states(self, operations: list[RollBackState]) -> None:
        if self.rollback:
            blocks = np.array([operation.block for operation in operations])
            counts = np.array([operation.num_rejected for operation in operations])
            self.rollback(self._memory.state_entries(blocks), counts)

    def _set_blocks(self, operations: list[SetBlocks]) -> None:
        runs = np.array([(run.group, run.row, run.first, len(run.blocks)) for run in operations])
        owners, nth = unroll(runs[:, -1])
        groups, rows, firsts, _ = runs[owners].T
        columns = firsts + nth
        blocks = np.array([block for run in operations for block in run.blocks])
        entries = self._memory.table_entries(groups, blocks)
        self.host_block_tables[groups, rows, columns] = entries
        offsets = np.ravel_multi_index((groups, rows, columns), self.block_tables.shape)
        where, what = upload(self.device, as_int64(offsets), entries)
        self.block_tables.view(-1).index_put_((where,), what)

    def _move_states(self, operations: list[MoveState]) -> None:
        rows = [move.row for move in operations]
        self.states[rows] = self._memory.state_entries(np.array([(move.source, move.target) for move in operations]))

    def _zero_slabs(self, operations: list[ZeroSlabs]) -> None:
        self._memory.zero_slabs(np.array([slab for operation in operations for slab in operation.slabs]))

    def _zero_blocks(self, operations: list[ZeroBlocks]) -> None:
        by_group: defaultdict[int, list[int]] = defaultdict(list)
        for operation in operations:
            by_group[operation.group] += operation.blocks
        for group, blocks in by_group.items():
            self._memory.zero_blocks(group, np.array(blocks))

    def _admit(self, new: Admission) -> None:
        sampling = new.sampling
        tokens = np.frombuffer(new.tokens, dtype=np.int32)
        self.tokens[new.row, : len(tokens)] = upload(self.device, tokens)[0]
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
