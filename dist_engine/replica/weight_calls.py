"""Runs the commands of `weight_commands` on one rank, between two steps."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import zmq
from torch import Tensor

from dist_engine import weight_commands as commands
from dist_engine.config.engine import EngineConfig
from dist_engine.config.families import describe
from dist_engine.config.file_stamps import unchanged
from dist_engine.config.files import ModelFiles, WeightFiles
from dist_engine.errors import Refusal, quote
from dist_engine.parallel.cuda_ipc import read_shared
from dist_engine.parallel.trainer_group import TrainerCommunicator
from dist_engine.protocol import Busy, RankReply
from dist_engine.replica.link import Link
from dist_engine.replica.weight_copy import WeightCopy
from dist_engine.replica.weights_digest import digest_alone
from dist_engine.worker.tensor_chunks import Piece, Unpacker, chunk_bytes, packed_chunks, unpacked_chunks
from dist_engine.worker.worker import Worker

_REPORT_SECONDS = 0.25


class WeightCalls:
    def __init__(self, link: Link, config: EngineConfig, worker: Worker, device: torch.device) -> None:
        self._link = link
        self._config = config
        self._worker = worker
        self._updater = worker.updater
        self._device = device
        self.set_digest: Callable[[bytes], bytes] | None = None  # a leader's. It returns the keys' new seed.
        self._last_report = 0.0
        self._specs: list[commands.TensorSpec] = []  # of the expected tensors
        self._unpacker = Unpacker([])
        self._chunks: Iterator[list[Piece]] | None = None
        self._trainer: TrainerCommunicator | None = None
        self._copy: WeightCopy | None = None

    def run(self, command: commands.WeightCommand) -> RankReply:
        """A command that fails leaves the rank running, since a caller's files and tensors can hold anything."""
        try:
            reply = RankReply(self._run(command) or b"")
        except zmq.ContextTerminated:
            raise
        except Exception as error:
            reply = RankReply(error=str(error) if isinstance(error, Refusal) else quote(error))
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return reply

    def _run(self, command: commands.WeightCommand) -> bytes | None:
        match command:
            case commands.BeginUpdate():
                self._updater.begin()
            case commands.CheckFolder(files):
                self._updater.check_folder(self._weight_files(files))
            case commands.LoadFolder(files, needs_digest):
                return self._load_folder(files, needs_digest)
            case commands.ExpectTensors(specs, is_whole):
                self._updater.expect(specs, is_whole)
                self._specs = specs
                self._unpacker = Unpacker(specs)
                self._chunks = None
            case commands.WriteChunk():
                self._write_chunk(command)
            case commands.ReadSharedBuffer(handle, num_bytes):
                if self._device.type != "cuda":
                    raise Refusal("A rank on a CPU cannot read a GPU's memory.")
                return read_shared(handle, num_bytes, self._device).cpu().numpy().tobytes()
            case commands.JoinTrainer(group):
                self._join_trainer(group)
            case commands.ReceiveBroadcast():
                self._receive_broadcast(command)
            case commands.FinishUpdate():
                self._updater.finish()
                return self._checksum()
            case commands.OpenInbox():
                return self._open_inbox()
            case commands.CopyWeights():
                return self._copy_weights(command)
            case commands.SetWeightsDigest(digest) if self.set_digest:
                return self.set_digest(digest)
            case commands.Sleep(keeps_weights):
                self._worker.sleep(keeps_weights)
            case commands.WakeUp(tags):
                self._worker.wake_up(tags)
        return None

    def _report(self, done: float = 0.0) -> None:
        """Tell the coordinator that this rank is not stalled, although it answers no ping."""
        if time.monotonic() - self._last_report > _REPORT_SECONDS:
            self._last_report = time.monotonic()
            self._link.send(Busy())

    def _checksum(self) -> bytes:
        return (self._updater.checksum or "").encode()

    # Folders.

    def _weight_files(self, files: ModelFiles) -> WeightFiles:
        load_format = self._config.settings.load_format
        if files != self._config.files:
            if not Path(files.name).is_dir():
                raise Refusal(f"{files.name!r:.300} is not a folder.", "Every host must have it under that path.")
            self._check_config(files)
            load_format = "auto"
        return files.indexed_weights(load_format)

    def _check_config(self, files: ModelFiles) -> None:
        """Refuse a config.json that describes another model, such as one with the same shapes and another RoPE."""
        if files.find("config.json") is None:
            return
        differences = self._config.differences_from(describe(files.read_config(), self._config.settings.hf_overrides))
        if differences:
            raise Refusal(
                f"The config.json in {files.name!r} describes another model. It differs in: {', '.join(differences)}.",
                "An update changes only the weights. For another model, start a new engine.",
            )

    def _load_folder(self, files: ModelFiles, needs_digest: bool) -> bytes | None:
        with unchanged(lambda: self._weight_files(files).paths):
            weight_files = self._weight_files(files)
            self._updater.load_folder(weight_files, self._report)
            if not (needs_digest and self.set_digest):
                return None
            # The same list as an engine that started on this folder would hash.
            paths = list(weight_files.paths)
            speculation = self._config.speculation
            if speculation and speculation.method == "mtp":
                paths += weight_files.paths
            elif speculation and speculation.files:
                paths += speculation.files.weights(self._config.settings.load_format)
            return digest_alone(paths, self._report)

    # Tensors.

    def _write_chunk(self, command: commands.WriteChunk) -> None:
        self._chunks = self._chunks or packed_chunks(self._specs, command.capacity)
        pieces = next(self._chunks)
        if command.is_handle:
            chunk = read_shared(command.data, chunk_bytes(pieces), self._device)
        else:
            chunk = torch.frombuffer(bytearray(command.data), dtype=torch.uint8)
        self._write(chunk, pieces)

    def _write(self, chunk: Tensor, pieces: list[Piece]) -> None:
        self._updater.write_tensors(self._unpacker.unpack(chunk, pieces), self._report)

    def _join_trainer(self, group: commands.TrainerGroup | None) -> None:
        previous = self._trainer
        self._trainer = None
        if previous:
            previous.close()
        if group:
            self._trainer = TrainerCommunicator(group, self._link.rank, self._device)

    def _receive_broadcast(self, command: commands.ReceiveBroadcast) -> None:
        assert self._trainer is not None
        group = self._trainer.group
        specs = command.tensors
        refusal = None
        for pieces in packed_chunks(specs, group.packed_buffer_size_bytes) if group.packed else unpacked_chunks(specs):
            chunk = self._trainer.receive(chunk_bytes(pieces), command.source_rank)
            self._report()
            try:
                if not (command.discards or refusal):
                    self._write(chunk, pieces)
            except Exception as error:  # the other ranks still need this one in each broadcast
                refusal = error
            del chunk  # before the next takes as much again
        if refusal:
            raise refusal

    # Siblings.

    def _open_inbox(self) -> bytes:
        if self._copy:
            self._copy.close()
        self._copy = WeightCopy(self._link.sockets, self._report)
        return self._copy.endpoint.encode()

    def _copy_weights(self, command: commands.CopyWeights) -> bytes:
        assert self._copy is not None
        sends = self._link.rank in command.sender_ranks
        self._copy.run(self._updater.models, command.peers[self._link.rank], sends)
        if not sends:
            self._updater.rebuild_derived_copies()
        return self._checksum()
