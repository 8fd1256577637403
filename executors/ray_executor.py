"""Ranks on a Ray cluster. Ray places and supervises them; steps travel over ZeroMQ and torch.distributed."""

import math
import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray
import zmq
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from dist_engine.config.hosts import SECRET
from dist_engine.errors import Refusal, quote
from dist_engine.executors.base import Executor, Exited, Program, join_all
from dist_engine.executors.channels import RankAddress, RouterSocket
from dist_engine.executors.network import tcp_endpoint
from dist_engine.executors.process import ProcessExit, RankProcess, default_environment

_FORWARDED_PREFIXES = ("NCCL_", "TORCH_NCCL_", "GLOO_", "HF_", "HUGGING_FACE_HUB_TOKEN", "UCX_", "NIXL_", SECRET)
_POLL_SECONDS = 0.2
_STOP_SECONDS = 30
_WHOLE_STAGES_SECONDS = 5  # within the margin between the placement's deadline and start-up's


class _Location(NamedTuple):
    """Where Ray has placed a rank."""

    ip: str
    gpu: str | None


class RankActor:
    """The actor that holds one rank's place. The rank is its child process, and so ends with it."""

    _process: RankProcess | None = None

    def locate(self) -> _Location:
        gpus = ray.get_runtime_context().get_accelerator_ids().get("GPU")
        return _Location(ray.util.get_node_ip_address(), str(gpus[0]) if gpus else None)

    def run(self, address: RankAddress, program: Program, forwarded: dict[str, str]) -> ProcessExit:
        """Run the rank until it ends. `forwarded` holds environment variables from the front process."""
        defaults = default_environment(address, address.ranks_on_host, shares_gpu=False)
        inherited = dict(os.environ)
        inherited.pop("OMP_NUM_THREADS", None)  # Ray sets it to 1
        self._process = RankProcess(address, program, defaults | inherited | forwarded)
        return self._process.wait()

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()


@dataclass
class _Launch:
    """One start of one group, and what it holds on the cluster."""

    stopped: threading.Event = field(default_factory=threading.Event)
    is_placed: bool = False
    placement_groups: list[Any] = field(default_factory=list)
    actors: dict[int, Any] = field(default_factory=dict)
    thread: threading.Thread | None = None

    @property
    def is_running(self) -> bool:
        return self.thread is not None and self.thread.is_alive()


@dataclass
class _JointStart:
    """What the groups that start together share."""

    ranks_needed: int  # by the layout, up to the last of these groups
    attempt: int
    program: Program
    earlier: list[_Launch]  # of the same ranks, which must end first
    placed: threading.Barrier
    locations: dict[int, _Location] = field(default_factory=dict)  # by rank


def _slots_by_host(group: Any, resource: str, stage_size: int) -> list[int]:
    """The bundle for each rank, in an order that keeps a stage on one node where that is possible.

    A slot is room for one rank in a bundle. Ray spreads bundles in any order, and a DCP group is neighbouring ranks.
    A replica that restarts on the same nodes gives each the same ranks, whose cache is in that node's store.
    """
    nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
    slots_by_node: dict[str, list[int]] = {node: [] for node in sorted(nodes.values())}
    for index, bundle in enumerate(group.bundle_specs):
        num_slots = int(bundle.get(resource, 0))
        slots_by_node[nodes[index]] += [index] * num_slots

    # Whole stages first and then the longest remainders, so that a node with few slots misaligns no later group.
    ordered = []
    for slots in sorted(slots_by_node.values(), key=len, reverse=True):
        ordered += slots[len(slots) % stage_size :]
    remainders = [slots[: len(slots) % stage_size] for slots in slots_by_node.values()]
    for remainder in sorted(remainders, key=len, reverse=True):
        ordered += remainder
    return ordered


def _first_ready(launch: _Launch, references: list[Any], deadline: float = math.inf) -> Any:
    """The first of these to be ready, or None at the deadline. Raises `InterruptedError` if the launch is stopped."""
    while time.monotonic() < deadline:
        if launch.stopped.is_set():
            raise InterruptedError
        ready, _ = ray.wait(references, timeout=_POLL_SECONDS)
        if ready:
            return ready[0]
    return None


def _join(launches: list[_Launch]) -> None:
    join_all([launch.thread for launch in launches if launch.thread], _STOP_SECONDS)


class RayExecutor(Executor):
    """Gives each group a launch and a thread of its own, so that each can be stopped alone.

    A group is a replica, or the replicas that share experts, with `stages` stages in all. It is placed as a whole: were
    two groups mixed over the same nodes, the loss of one node would end both.
    """

    shares_files = False

    def __init__(self, stages: int, stage_size: int, gpus: bool, placement_timeout: float) -> None:
        self._stage_size = stage_size
        self._group_size = stages * stage_size
        self._timeout = placement_timeout
        self._resource = "GPU" if gpus else "CPU"
        self._given_group = ray.util.get_current_placement_group()
        # Once, so that a rank keeps its bundle even if Ray moves that to another node.
        self._given_slots = _slots_by_host(self._given_group, self._resource, stage_size) if self._given_group else []
        self._keys = zmq.curve_keypair()
        self.router_socket = RouterSocket(tcp_endpoint(ray.util.get_node_ip_address()), self._keys)
        self._launches: list[_Launch] = []
        self._launch_of: dict[int, _Launch] = {}  # each rank's latest

    def start(self, ranks: Sequence[int], attempt: int, program: Program) -> None:
        earlier = [self._launch_of[rank] for rank in ranks if rank in self._launch_of]
        groups = [ranks[start : start + self._group_size] for start in range(0, len(ranks), self._group_size)]
        joint = _JointStart(ranks[-1] + 1, attempt, program, earlier, threading.Barrier(len(groups)))
        self._launches = [launch for launch in self._launches if launch.is_running]
        for group_ranks in groups:
            launch = _Launch()
            self._launches.append(launch)
            self._launch_of |= dict.fromkeys(group_ranks, launch)
            launch.thread = threading.Thread(target=self._supervise, args=(launch, group_ranks, joint), daemon=True)
            launch.thread.start()

    def _supervise(self, launch: _Launch, ranks: Sequence[int], joint: _JointStart) -> None:
        """A launch's thread: place a group, run it until a rank ends, report that, and release everything."""
        try:
            _join(joint.earlier)
            self._place(launch, ranks, joint.ranks_needed)
            for rank, actor in launch.actors.items():
                joint.locations[rank] = ray.get(_first_ready(launch, [actor.locate.remote()]))
            launch.is_placed = True
            joint.placed.wait()  # a rank's environment depends on its neighbours from all groups
            self.router_socket.post(self._run_until_exit(launch, joint))
        except (InterruptedError, threading.BrokenBarrierError):
            pass
        except Refusal as refusal:
            self.router_socket.post(Exited(ranks[0], joint.attempt, str(refusal), refusal=True))
        except Exception as error:
            self.router_socket.post(Exited(ranks[0], joint.attempt, f"could not be started on Ray ({error})"))
        finally:
            joint.placed.abort()
            self._release(launch)

    def _run_until_exit(self, launch: _Launch, joint: _JointStart) -> Exited:
        """Run the group's ranks, and return the first exit."""
        rank_of_run = {self._run(actor, rank, joint): rank for rank, actor in launch.actors.items()}
        run = _first_ready(launch, list(rank_of_run))
        try:
            ended = ray.get(run)
        except ray.exceptions.RayError as error:
            cause = quote(error).splitlines()[0]
            ended = ProcessExit(f"was lost with its Ray actor or node ({cause})", crashed=False)
        rank = rank_of_run[run]
        return Exited(rank, joint.attempt, f"on {joint.locations[rank].ip} {ended.how}", crashed=ended.crashed)

    def _place(self, launch: _Launch, ranks: Sequence[int], total: int) -> None:
        """Make an actor for each rank, in the user's placement group or a new one. The layout needs `total`."""
        group = self._given_group
        if group:
            self.check_size(total)
            bundles = [self._given_slots[rank] for rank in ranks]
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

        To pack single slots would fill a node to the last, and cut a stage in two.
        """
        size = self._stage_size
        stages = self._group_size // size
        room = sum(node["Resources"].get(self._resource, 0) // size for node in ray.nodes() if node["Alive"])
        if min(size, stages) == 1 or room < stages:
            return None
        group = ray.util.placement_group([{self._resource: size}] * stages, strategy="PACK")
        launch.placement_groups.append(group)
        deadline = time.monotonic() + min(_WHOLE_STAGES_SECONDS, self._timeout / 4)
        if _first_ready(launch, [group.ready()], deadline):
            return group
        ray.util.remove_placement_group(launch.placement_groups.pop())
        return None

    def _reserve(self, launch: _Launch, size: int, total: int) -> Any:
        """A placement group on as few nodes as fit. An autoscaler has until the deadline to add nodes."""
        group = ray.util.placement_group([{self._resource: 1}] * size, strategy="PACK")
        launch.placement_groups.append(group)
        if _first_ready(launch, [group.ready()], time.monotonic() + self._timeout) is None:
            free = ray.available_resources().get(self._resource, 0)
            whole = ray.cluster_resources().get(self._resource, 0)
            raise Refusal(
                f"The layout needs {total} {self._resource}s, {size} for each replica or expert group. After "
                f"{self._timeout:g} seconds one still had no place: Ray has {whole:g}, of which {free:g} are free.",
                "Add nodes, or lower --tensor-parallel-size, --pipeline-parallel-size or --data-parallel-size.",
            )
        return group

    def _run(self, actor: Any, rank: int, joint: _JointStart) -> Any:
        """Start a rank on its actor. Returns the reference to its `ProcessExit`."""
        location = joint.locations[rank]
        neighbours = [other for other in joint.locations.values() if other.ip == location.ip]
        forwarded = {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED_PREFIXES)}
        gpu_index = None
        if location.gpu:
            # NCCL's fast paths need a rank to see its neighbours' GPUs, where Ray shows each actor only its own.
            visible = sorted(other.gpu for other in neighbours if other.gpu)
            forwarded["CUDA_VISIBLE_DEVICES"] = ",".join(visible)
            gpu_index = visible.index(location.gpu)
        address = RankAddress(
            rank,
            joint.attempt,
            self.router_socket.endpoint,
            gpu_index,
            location.ip,
            keys=self._keys,
            host=f"{self.router_socket.engine_id} {location.ip}",
            ranks_on_host=len(neighbours),
        )
        return actor.run.remote(address, joint.program, forwarded)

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
            for group in launch.placement_groups:
                ray.util.remove_placement_group(group)

    def stop(self, ranks: Sequence[int]) -> None:
        for rank in ranks:
            if rank in self._launch_of:
                self._launch_of[rank].stopped.set()

    def check_size(self, num_ranks: int) -> None:
        """Only a placement group sets a limit. A cluster can get further nodes, from an autoscaler."""
        num_slots = len(self._given_slots)
        if self._given_group and num_ranks > num_slots:
            raise Refusal(f"The layout needs {num_ranks} {self._resource}s, and the placement group has {num_slots}.")

    def have_ended(self, ranks: Sequence[int]) -> bool:
        return not any(self._launch_of[rank].is_running for rank in ranks if rank in self._launch_of)

    def unplaced_ranks(self) -> set[int]:
        return {rank for rank, launch in self._launch_of.items() if not launch.is_placed}

    def close(self) -> None:
        self.stop(list(self._launch_of))
        _join(self._launches)
        self.router_socket.close()
