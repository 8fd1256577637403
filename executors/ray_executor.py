"""Ranks on a Ray cluster. Ray places and supervises them; steps travel over ZeroMQ and torch.distributed."""

import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import ray
import zmq
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from dist_engine.errors import Refusal, quote
from dist_engine.executors.base import Executor, Exited, Program
from dist_engine.executors.channels import RankAddress, RouterSocket
from dist_engine.executors.network import tcp_endpoint
from dist_engine.executors.process import RankProcess, defaults_for

_FORWARDED = ("NCCL_", "TORCH_NCCL_", "GLOO_", "HF_", "HUGGING_FACE_HUB_TOKEN")
_POLL_SECONDS = 0.2
_STOP_SECONDS = 30
_WHOLE_STAGES_SECONDS = 5  # within the margin between the placement's deadline and start-up's


class RankActor:
    """The actor that holds one rank's place. The rank is its child process, and so ends with it."""

    _process: RankProcess | None = None

    def locate(self) -> tuple[str, str | None]:
        gpus = ray.get_runtime_context().get_accelerator_ids().get("GPU")
        return ray.util.get_node_ip_address(), str(gpus[0]) if gpus else None

    def run(
        self, rank_address: RankAddress, program: Program, ranks_on_host: int, forwarded: dict[str, str]
    ) -> tuple[str, bool]:
        own = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}  # Ray sets that to 1
        self._process = RankProcess(
            rank_address, program, defaults_for(rank_address, ranks_on_host, False) | own | forwarded
        )
        return self._process.wait()

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()


@dataclass
class _Launch:
    """What one start of some ranks holds."""

    stopped: threading.Event = field(default_factory=threading.Event)
    is_placed: bool = False
    groups: list[Any] = field(default_factory=list)
    actors: dict[int, Any] = field(default_factory=dict)
    thread: threading.Thread | None = None


@dataclass
class _JointStart:
    """What the replicas that start together share."""

    size: int
    attempt: int
    program: Program
    earlier: list[_Launch]
    placed: threading.Barrier
    locations: dict[int, tuple[str, str | None]] = field(default_factory=dict)  # each rank's address and GPU


def _slots_by_host(group: Any, resource: str, stage_size: int) -> list[int]:
    """The bundle of each place for a rank. Ray spreads bundles in any order, and a DCP group is neighbouring ranks."""
    nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
    by_node: dict[str, list[int]] = {}
    for index, bundle in enumerate(group.bundle_specs):
        by_node.setdefault(nodes[index], []).extend([index] * int(bundle.get(resource, 0)))
    # Whole stages first and then the longest rests, so that a node with few places puts no later group out of line.
    fullest_first = sorted(by_node.values(), key=len, reverse=True)
    whole = [slot for slots in fullest_first for slot in slots[len(slots) % stage_size :]]
    rests = sorted((slots[: len(slots) % stage_size] for slots in by_node.values()), key=len, reverse=True)
    return whole + [slot for rest in rests for slot in rest]


class RayExecutor(Executor):
    shares_files = False

    def __init__(self, stages: int, stage_size: int, gpus: bool, placement_timeout: float) -> None:
        self._stage_size, self._replica_size, self._timeout = stage_size, stages * stage_size, placement_timeout
        self._resource = "GPU" if gpus else "CPU"
        self._given_group = ray.util.get_current_placement_group()
        # Once, so that a rank keeps its bundle even if Ray moves that to another node.
        self._given_slots = _slots_by_host(self._given_group, self._resource, stage_size) if self._given_group else []
        self._keys = zmq.curve_keypair()
        self.router_socket = RouterSocket(tcp_endpoint(ray.util.get_node_ip_address()), self._keys)
        self._launches: list[_Launch] = []
        self._owners: dict[int, _Launch] = {}

    def start(self, ranks: Sequence[int], attempt: int, program: Program) -> None:
        # One launch for each replica, so that each can be stopped alone.
        earlier = [self._owners[rank] for rank in ranks if rank in self._owners]
        replicas = [ranks[start : start + self._replica_size] for start in range(0, len(ranks), self._replica_size)]
        launches = [_Launch() for _ in replicas]
        self._launches = [each for each in self._launches if each.thread and each.thread.is_alive()] + launches
        joint = _JointStart(len(ranks), attempt, program, earlier, threading.Barrier(len(replicas)))
        for replica, launch in zip(replicas, launches, strict=True):
            self._owners |= dict.fromkeys(replica, launch)
            launch.thread = threading.Thread(target=self._supervise, args=(launch, replica, joint), daemon=True)
            launch.thread.start()

    def _supervise(self, launch: _Launch, ranks: Sequence[int], joint: _JointStart) -> None:
        attempt, locations = joint.attempt, joint.locations
        try:
            self._join(joint.earlier)
            self._place(launch, ranks, joint.size)
            for rank, actor in launch.actors.items():
                locations[rank] = ray.get(self._first(launch, [actor.locate.remote()]))
            launch.is_placed = True
            joint.placed.wait()
            runs = {self._run(actor, rank, joint): rank for rank, actor in launch.actors.items()}
            ended = self._first(launch, list(runs))
            try:
                how, crashed = ray.get(ended)
            except ray.exceptions.RayError as error:
                how, crashed = f"was lost with its Ray actor or node ({quote(error).splitlines()[0]})", False
            self.router_socket.post(
                Exited(runs[ended], attempt, f"on {locations[runs[ended]][0]} {how}", crashed=crashed)
            )
        except (InterruptedError, threading.BrokenBarrierError):
            pass
        except Refusal as refusal:
            self.router_socket.post(Exited(ranks[0], attempt, str(refusal), refusal=True))
        except Exception as error:
            self.router_socket.post(Exited(ranks[0], attempt, f"could not be started on Ray ({error})"))
        finally:
            joint.placed.abort()
            self._release(launch)

    @staticmethod
    def _first(launch: _Launch, references: list[Any], deadline: float = float("inf")) -> Any:
        """The first of these to be ready, or None at the deadline."""
        while time.monotonic() < deadline:
            if launch.stopped.is_set():
                raise InterruptedError
            if ready := ray.wait(references, timeout=_POLL_SECONDS)[0]:
                return ready[0]
        return None

    def _place(self, launch: _Launch, ranks: Sequence[int], total: int) -> None:
        if group := self._given_group:
            slots = self._given_slots
            if len(slots) <= ranks[-1]:
                raise Refusal(f"The layout needs {total} {self._resource}s, and the placement group has {len(slots)}.")
            bundles = [slots[rank] for rank in ranks]
        else:
            group = self._reserve_whole_stages(launch) or self._reserve(launch, len(ranks), total)
            bundles = _slots_by_host(group, self._resource, self._stage_size)
        actor_class = ray.remote(RankActor)
        for rank, bundle in zip(ranks, bundles, strict=True):
            launch.actors[rank] = actor_class.options(
                num_cpus=0,  # the bundle is the reservation
                num_gpus=int(self._resource == "GPU"),
                max_concurrency=2,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=bundle),
            ).remote()

    def _reserve_whole_stages(self, launch: _Launch) -> Any:
        """A placement group with each stage on one node, or None if the nodes have no such room now.

        To pack single places would fill a node to the last, and cut a stage in two.
        """
        size, stages = self._stage_size, self._replica_size // self._stage_size
        room = sum(node["Resources"].get(self._resource, 0) // size for node in ray.nodes() if node["Alive"])
        if min(size, stages) == 1 or room < stages:
            return None
        group = ray.util.placement_group([{self._resource: size}] * stages, strategy="PACK")
        launch.groups.append(group)
        if self._first(launch, [group.ready()], time.monotonic() + min(_WHOLE_STAGES_SECONDS, self._timeout / 4)):
            return group
        ray.util.remove_placement_group(launch.groups.pop())
        return None

    def _reserve(self, launch: _Launch, size: int, total: int) -> Any:
        """A placement group on as few nodes as fit. An autoscaler has until the deadline to add nodes."""
        group = ray.util.placement_group([{self._resource: 1}] * size, strategy="PACK")
        launch.groups.append(group)
        if self._first(launch, [group.ready()], time.monotonic() + self._timeout) is None:
            free, whole = (each().get(self._resource, 0) for each in (ray.available_resources, ray.cluster_resources))
            raise Refusal(
                f"The layout needs {total} {self._resource}s, {size} for each replica. After {self._timeout:g} seconds "
                f"a replica still had no place: Ray has {whole:g}, of which {free:g} are free.",
                "Add nodes, or lower --tensor-parallel-size, --pipeline-parallel-size or --data-parallel-size.",
            )
        return group

    def _run(self, actor: Any, rank: int, joint: _JointStart) -> Any:
        address, gpu = joint.locations[rank]
        neighbours = [other for host, other in joint.locations.values() if host == address]
        forwarded = {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)}
        # NCCL's fast paths need a rank to see its neighbours' GPUs, where Ray shows each actor only its own.
        visible = sorted(filter(None, neighbours))
        if gpu:
            forwarded["CUDA_VISIBLE_DEVICES"] = ",".join(visible)
        index = visible.index(gpu) if gpu else None
        rank_address = RankAddress(rank, joint.attempt, self.router_socket.endpoint, index, address, keys=self._keys)
        return actor.run.remote(rank_address, joint.program, len(neighbours), forwarded)

    @staticmethod
    def _release(launch: _Launch) -> None:
        if not ray.is_initialized():  # any call would now start a new Ray
            return
        with suppress(Exception):  # the actors, or the cluster, can be gone already
            kills = [actor.kill.remote() for actor in launch.actors.values()]
            if kills:
                ray.wait(kills, num_returns=len(kills), timeout=5)
            for actor in launch.actors.values():
                ray.kill(actor)
            for group in launch.groups:
                ray.util.remove_placement_group(group)

    @staticmethod
    def _join(launches: list[_Launch]) -> None:
        deadline = time.monotonic() + _STOP_SECONDS
        for launch in launches:
            if launch.thread:
                launch.thread.join(max(deadline - time.monotonic(), 0))

    def stop(self, ranks: Sequence[int]) -> None:
        for rank in ranks:
            if rank in self._owners:
                self._owners[rank].stopped.set()

    def unplaced_ranks(self) -> set[int]:
        return {rank for rank, launch in self._owners.items() if not launch.is_placed}

    def close(self) -> None:
        self.stop(list(self._owners))
        self._join(self._launches)
        self.router_socket.close()
