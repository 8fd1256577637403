"""An engine on several hosts with no Ray: the head waits for the others, and each `--headless` one joins it."""

import hashlib
import ipaddress
import json
import socket
import time
from contextlib import ExitStack, suppress
from dataclasses import fields, replace
from pathlib import Path

import msgspec
from msgspec import structs

from dist_engine import __version__
from dist_engine.config.engine import EngineConfig, resolve
from dist_engine.config.files import ModelFiles
from dist_engine.config.hosts import head_address, hosts_of, local_ranks
from dist_engine.config.options import flag
from dist_engine.config.settings import Settings
from dist_engine.console import log
from dist_engine.errors import Refusal
from dist_engine.executors.agent import Agent
from dist_engine.executors.base import Executor, Program
from dist_engine.executors.host_protocol import Host, cluster_keys
from dist_engine.executors.multi_node import MultiNodeExecutor
from dist_engine.executors.network import LOOPBACK, every_interface, interface_of, tcp_endpoint
from dist_engine.executors.roster import Roster

_LAYOUT = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
# Each host has its own value of these, and of the group "Hosts". For all other settings, the head's value holds.
_PER_HOST = ("model", "revision", "download_dir", "device", "device_ids", "startup_timeout")
# The pieces that are hashed, over all weight files. In a model of 8B that is a piece of every large matrix.
_SAMPLES = 4096
_SAMPLE_BYTES = 16 << 10
_LOG_SECONDS = 30.0
# Under --max-model-len auto the first replicas fix the length, so the others get this long to have a say in it.
_AUTO_LENGTH_GRACE_SECONDS = 30.0


def gather_hosts(
    config: EngineConfig, gpus: list[int | None], join_timeout: float, every_host: bool
) -> tuple[EngineConfig, Executor]:
    """As the head, whose own ranks run on `gpus`: wait for the hosts of one replica, or for `every_host`."""
    settings = config.settings
    keys = cluster_keys()
    this_host = _this_host(config, gpus)
    name, port = head_address(settings)
    ip = _own_address(name)
    if not (settings.master_addr or settings.data_parallel_address):
        log.warning("No other machine can join on %s. Give this host's address with --master-addr", name)
    with ExitStack() as cleanup:
        roster = Roster(this_host, tcp_endpoint(ip or every_interface(), port), keys)
        cleanup.callback(roster.close)
        _await_hosts(roster, config, f"{name} port {port}", every_host)
        if roster.facts["--device"] != config.device:
            config = resolve(settings, "cuda" if roster.facts["--device"] == "cuda" else "cpu")
        log.info("NCCL and gloo cannot authenticate or encrypt, so keep the hosts' network private")
        executor = MultiNodeExecutor(structs.replace(this_host, ip=ip or ""), roster, settings.ranks, join_timeout)
        cleanup.pop_all()
    return config, executor


def _own_address(name: str) -> str | None:
    """The IP address that the head listens on, or None for every interface.

    A host name gives None. It may not resolve yet, or resolve to loopback here and to another address elsewhere.
    """
    try:
        address = ipaddress.ip_address(LOOPBACK if name == "localhost" else name)
    except ValueError:
        return None
    if address.is_unspecified:
        return None
    if not address.is_loopback and interface_of(str(address)) is None:
        raise Refusal(
            f"The head's address is given as {name}, and no interface of this host has that address.",
            "Correct --master-addr or --data-parallel-address. If the head is another host, add --headless here.",
        )
    return str(address)


def _await_hosts(roster: Roster, config: EngineConfig, where: str, every_host: bool) -> None:
    """Take in hosts until all have joined, or until enough have for one group of ranks that can serve alone."""
    settings = config.settings
    group_size = settings.ranks if every_host else config.ep_replicas * settings.replica_size
    grace = min(_AUTO_LENGTH_GRACE_SECONDS, settings.startup_timeout) if config.fits_context_to_memory else 0.0
    began = time.monotonic()
    next_log_time = 0.0
    while missing := roster.missing(range(settings.ranks)):
        waited = time.monotonic() - began
        late_hosts = hosts_of(settings, missing)
        incomplete_groups = {rank // group_size for rank in missing}
        can_serve = len(incomplete_groups) < settings.ranks // group_size
        if can_serve and waited >= grace:
            log.info("Waiting on %s for %s, and starting the other replicas meanwhile", where, late_hosts)
            return
        if waited > settings.startup_timeout:
            raise Refusal(
                f"No host joined for {late_hosts} within {settings.spelled('startup_timeout')} "
                f"seconds. {roster.last_refusal}".rstrip(),
                f"Run the same command there with --headless and its own rank, and check that it can reach {where}.",
            )
        if waited >= next_log_time:
            next_log_time = waited + _LOG_SECONDS
            log.info("Waiting on %s for %s", where, late_hosts)
        roster.turn()
    log.info("All hosts have joined")


def join_head(config: EngineConfig, gpus: list[int | None], rejoin: bool) -> None:
    """As a `--headless` host: run ranks on `gpus` for the head, until it shuts down."""
    settings = config.settings
    warned: set[str] = set()

    def localize(program: Program) -> Program:
        """The head's program, with this host's own settings put in."""
        head_config = msgspec.msgpack.decode(program.payload, type=EngineConfig)
        for name in sorted(_overruled(settings, head_config.settings) - warned):
            log.warning("%s has no effect here, since the head's settings hold on every host", settings.spelled(name))
            warned.add(name)
        return structs.replace(program, payload=msgspec.msgpack.encode(_on_this_host(head_config, config)))

    agent = Agent(_this_host(config, gpus), head_address(settings), cluster_keys(), localize)
    agent.run(settings.startup_timeout, rejoin)


def _on_this_host(head: EngineConfig, local: EngineConfig) -> EngineConfig:
    """The head's config, with this host's GPUs, its copy of the model and its folder for downloads."""
    settings = replace(head.settings, device_ids=local.settings.device_ids)
    speculation = head.speculation
    if speculation and speculation.files == head.files:  # an MTP layer lies among the model's weights
        speculation = structs.replace(speculation, files=local.files)
    elif speculation and speculation.files:
        drafter_files = structs.replace(speculation.files, download_dir=local.files.download_dir)
        speculation = structs.replace(speculation, files=drafter_files)
    return structs.replace(head, settings=settings, files=local.files, speculation=speculation)


def _overruled(local: Settings, head: Settings) -> set[str]:
    """The settings that were given here, and for which the head's different value holds."""
    names = set()
    for item in fields(Settings):
        if item.name in _PER_HOST or item.metadata["group"] == "Hosts":
            continue
        value = getattr(local, item.name)
        if value != item.default and value != getattr(head, item.name):
            names.add(item.name)
    return names


def _this_host(config: EngineConfig, gpus: list[int | None]) -> Host:
    """This host's ranks, and the facts in which all hosts must agree."""
    settings = config.settings
    facts = {"version of dist-engine": __version__} | _model_facts(config.files, settings.load_format)
    facts |= {flag(name): str(getattr(settings, name)) for name in _LAYOUT}
    if gpus or settings.device != "auto":
        facts["--device"] = config.device
    return Host(name=socket.gethostname(), ip="", first_rank=local_ranks(settings).start, gpus=gpus, facts=facts)


def _model_facts(files: ModelFiles, load_format: str) -> dict[str, str]:
    """What tells models apart, wherever each host keeps its copy. Fine-tunes of one model share its config."""
    saved = json.dumps(files.read_json("config.json"), sort_keys=True)
    facts = {"model's config.json": f"one with the hash {hashlib.sha256(saved.encode()).hexdigest()[:12]}"}
    if not Path(files.name).is_dir():
        facts["model"] = f"the hub's commit {files.revision}"
    else:
        with suppress(Refusal, OSError):  # a head needs no weights, and a rank that lacks them says so itself
            weights = files.weights(load_format)
            if weights:
                facts["model"] = f"a folder whose weights have the hash {_sampled_hash(weights)}"
    return facts


def _sampled_hash(paths: list[Path]) -> str:
    """Hash evenly spread pieces of the files, since to read them whole would take minutes.

    This turns a host away before it loads anything. The exact test is the checksum of what its ranks then load.
    """
    digest = hashlib.sha256()
    samples_per_file = max(_SAMPLES // len(paths), 1)
    for path in paths:
        size = path.stat().st_size
        digest.update(b"%d" % size)
        stride = max(size // samples_per_file, _SAMPLE_BYTES)
        with path.open("rb") as file:
            for offset in range(0, size, stride):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:12]
