"""Copies a rank's weights to its counterpart in a replica that has started since they came."""

import uuid
from collections.abc import Callable, Iterator

import numpy as np
import torch
import zmq
from msgspec import Struct, msgpack
from torch import Tensor

from dist_engine.errors import Refusal
from dist_engine.executors.channels import RankSockets
from dist_engine.models.base import Model
from dist_engine.models.loader import compute_checksum
from dist_engine.worker.tensor_chunks import as_bytes

_PIECE_BYTES = 32 << 20
_SILENCE_SECONDS = 30


class _ModelHeader(Struct):
    """What comes before a model's tensors."""

    tensor_bytes: list[int]
    placements: list[list[int]]  # under load balancing: each layer's expert in each slot
    present_checksum: str  # with the experts where they are now
    checksum: str | None  # as they were loaded


class WeightCopy:
    """One end of one copy. Each message is acknowledged, so that only one piece is ever under way."""

    def __init__(self, sockets: RankSockets, report: Callable[[float], None]) -> None:
        self._sockets = sockets
        self._report = report
        self._inbox, self.endpoint = sockets.open_inbox(f"w{uuid.uuid4().hex[:6]}-")

    def run(self, models: list[Model], peer: str, sends: bool) -> None:
        self._outbox = self._sockets.connect_to(peer)
        with self._inbox, self._outbox:
            self._outbox.linger = 1000  # for the last acknowledgement
            for model in models:
                if sends:
                    self._send_model(model)
                else:
                    self._receive_model(model)

    def close(self) -> None:
        self._inbox.close()

    def _send_model(self, model: Model) -> None:
        weights = model.context.weights
        header = _ModelHeader(
            tensor_bytes=[tensor.nbytes for tensor in weights.tensors],
            placements=[expert_map.placement.tolist() for expert_map in model.context.expert_maps],
            present_checksum=compute_checksum(weights),
            checksum=weights.checksum,
        )
        self._outbox.send(msgpack.encode(header))
        self._next_message()
        for piece in _pieces(model):
            self._outbox.send(piece.cpu().numpy().data)
            self._next_message()

    def _receive_model(self, model: Model) -> None:
        weights = model.context.weights
        header = msgpack.decode(self._next_message(), type=_ModelHeader)
        if header.tensor_bytes != [tensor.nbytes for tensor in weights.tensors]:
            raise Refusal("Its sibling's tensors have other sizes, so the model's own files have changed.")
        self._outbox.send(b"")
        for piece in _pieces(model):
            piece.copy_(torch.frombuffer(bytearray(self._next_message()), dtype=torch.uint8))
            self._outbox.send(b"")
        for expert_map, placement in zip(model.context.expert_maps, header.placements, strict=True):
            expert_map.place(np.array(placement))
        if compute_checksum(weights) != header.present_checksum:
            raise Refusal("The weights that its sibling sent have another checksum here.")
        weights.checksum = header.checksum

    def _next_message(self) -> bytes:
        for _ in range(_SILENCE_SECONDS):
            self._report(0.0)
            if self._inbox.poll(1000, zmq.POLLIN):
                return self._inbox.recv()
        raise Refusal(f"Its sibling sent nothing for {_SILENCE_SECONDS} seconds while they copied the weights.")


def _pieces(model: Model) -> Iterator[Tensor]:
    for tensor in model.context.weights.tensors:
        if tensor.numel():
            yield from as_bytes(tensor).split(_PIECE_BYTES)
