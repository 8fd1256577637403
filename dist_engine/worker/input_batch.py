"""Each running request's fixed row: its tokens on the device, its block tables and its sampling settings."""

import numpy as np
import torch

from dist_engine.buffers import as_int64, upload
from dist_engine.config.engine import EngineConfig
from dist_engine.protocol import ON_DEVICE
from dist_engine.step import Admission, ScheduledRequest, SchedulerOutput
from dist_engine.worker import mrope
from dist_engine.worker.block_tables import BlockTables
from dist_engine.worker.cache_memory import CacheMemory
from dist_engine.worker.logits_processors import Restrictions

# The fields of a row's settings that are copied from its `Sampling`.
_FROM_SAMPLING = {
    "seed": np.uint64,
    "top_k": np.int32,
    "temperature": np.float32,
    "top_p": np.float32,
    "min_p": np.float32,
    "repetition_penalty": np.float32,
    "presence_penalty": np.float32,
    "frequency_penalty": np.float32,
}
_DERIVED = {
    "prompt_len": np.int32,
    "rope_offset": np.int32,  # from its positions to its rows of the RoPE table
    "adapter_slot": np.int32,
    "images_end": np.int32,  # under M-RoPE. That offset holds only from there on.
    "logprobs": np.int32,  # -1 is none
    "prompt_logprobs": np.int32,
    # What asks for more than plain sampling.
    "filtered": np.bool_,
    "penalized": np.bool_,
    "restricted": np.bool_,
}
_SETTINGS = {**_FROM_SAMPLING, **_DERIVED}


class InputBatch:
    def __init__(self, config: EngineConfig, memory: CacheMemory, device: torch.device) -> None:
        self.device = device
        self._max_len = config.max_model_len
        self._has_stages = config.pp > 1
        # Padding and warm-up use one more row, which writes nothing to the cache.
        self.dummy_row = config.max_num_seqs
        num_rows = self.dummy_row + 1
        self.block_tables = BlockTables(config, memory, num_rows, device)
        # Sampled tokens land here, so the next step can read them before the host has seen them.
        self.row_length = config.max_model_len + 1
        if device.type == "cpu":  # takes memory only where it is used
            self.tokens = torch.from_numpy(np.zeros((num_rows, self.row_length), dtype=np.int32))
        else:
            self.tokens = torch.zeros(num_rows, self.row_length, dtype=torch.int32, device=device)
        self.flat_tokens = self.tokens.view(-1)
        self.settings = np.zeros(num_rows, dtype=list(_SETTINGS.items()))
        self._has_mrope = bool(config.vision and config.vision.mrope_section)
        self.shifts_positions = self._has_mrope or config.model.long_rope_after is not None  # from a token's place
        self._early_positions: dict[int, np.ndarray] = {}  # by row: M-RoPE's, up to its last image's end
        self.restrictions: dict[int, Restrictions] = {}  # by row

    def update(self, step: SchedulerOutput) -> None:
        """Bring the tables and the cache to where the step's forward pass needs them."""
        if step.admitted:
            self.block_tables.clear([admission.row for admission in step.admitted])
        for admission in step.admitted:
            self._admit(admission)
        if step.verifying or self._has_stages:
            self._write_tokens(step.requests)
        self.block_tables.apply(step.operations)

    def rope_rows(self, rows: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Return each token's row of the RoPE table. An image's token gets that of its position in time."""
        if self._has_mrope and (places < self.settings["images_end"][rows]).any():
            return self.mrope_rows(rows, places)[:, 0]
        return places + self.settings["rope_offset"][rows]

    def mrope_rows(self, rows: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Return [tokens, 3]: each token's rows for its three positions."""
        settings = self.settings[["rope_offset", "images_end"]][rows]
        positions = (places + settings["rope_offset"])[:, None].repeat(3, axis=1)
        is_early = places < settings["images_end"]
        for row in set(rows[is_early].tolist()):
            tokens = is_early & (rows == row)
            positions[tokens] = self._early_positions[row][places[tokens]]
        return positions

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
            places, values = upload(self.device, as_int64(np.array(offsets)), np.array(tokens))
            self.flat_tokens.index_put_((places,), values)

    def _admit(self, admission: Admission) -> None:
        row = admission.row
        sampling = admission.sampling
        (tokens,) = upload(self.device, np.frombuffer(admission.tokens, dtype=np.int32))
        self.tokens[row, : len(tokens)] = tokens

        rope_offset = self._max_len if admission.long_rope else 0
        self._early_positions.pop(row, None)
        if admission.images and self._has_mrope:
            self._early_positions[row], rope_offset = mrope.positions_through(admission.images)

        is_restricted = bool(sampling.logit_bias or sampling.allowed_ids or (sampling.min_tokens and sampling.stop_ids))
        filters = (sampling.top_k, sampling.top_p, sampling.min_p)
        penalties = (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty)
        values = {name: getattr(sampling, name) for name in _FROM_SAMPLING} | {
            "prompt_len": admission.prompt_len,
            "rope_offset": rope_offset,
            "images_end": len(self._early_positions.get(row, ())),
            "adapter_slot": admission.adapter_slot,
            "logprobs": -1 if sampling.logprobs is None else sampling.logprobs,
            "prompt_logprobs": -1 if sampling.prompt_logprobs is None else sampling.prompt_logprobs,
            "filtered": sampling.temperature > 0 and filters != (0, 1, 0),
            "penalized": penalties != (1, 0, 0),
            "restricted": is_restricted,
        }
        self.settings[row] = tuple(values[name] for name in _SETTINGS)
        self.restrictions.pop(row, None)
        if is_restricted:
            self.restrictions[row] = Restrictions(sampling, admission.prompt_len, self.device)
