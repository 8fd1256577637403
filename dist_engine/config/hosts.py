"""What vLLM's multi-node flags say: which ranks run on this host, and where the head is.

The head is the process with the coordinator. Every other host runs `serve --headless`.
"""

from collections.abc import Iterator, Sequence

from dist_engine.config.settings import Settings
from dist_engine.errors import counted

SECRET = "DIST_ENGINE_CLUSTER_SECRET"  # a variable and no flag, since anyone can read a command line
# vLLM's defaults.
_MASTER_PORT = 29501
_DATA_PARALLEL_RPC_PORT = 29550


def local_ranks(settings: Settings) -> range:
    """The ranks that run on this host."""
    if settings.data_parallel_size_local == 0:
        return range(0)
    if settings.nnodes > 1:
        per_node = settings.ranks // settings.nnodes
        return range(settings.node_rank * per_node, (settings.node_rank + 1) * per_node)
    first_replica = settings.data_parallel_start_rank or 0
    num_replicas = settings.data_parallel_size_local or settings.data_parallel_size - first_replica
    return range(first_replica * settings.replica_size, (first_replica + num_replicas) * settings.replica_size)


def spans_hosts(settings: Settings) -> bool:
    """Whether these flags spread the ranks over several hosts. Ray can do that with none of them."""
    return settings.headless or len(local_ranks(settings)) < settings.ranks


def head_address(settings: Settings) -> tuple[str, int]:
    """The head's host and port. vLLM has one for a replica's ranks and one for the replicas, and here one does both."""
    host = settings.data_parallel_address or settings.master_addr or "127.0.0.1"
    default = _MASTER_PORT if settings.nnodes > 1 else _DATA_PARALLEL_RPC_PORT
    return host.strip("[]"), settings.data_parallel_rpc_port or settings.master_port or default


def hosts_of(settings: Settings, ranks: Sequence[int]) -> str:
    """The hosts that run these ranks, as the user would know them."""
    if settings.nnodes > 1:
        label = "--node-rank"
        numbers = {rank // (settings.ranks // settings.nnodes) for rank in ranks}
    else:
        label = "data-parallel rank"
        numbers = {rank // settings.replica_size for rank in ranks}
    return f"{label} {', '.join(map(str, sorted(numbers)))}"


def host_problems(settings: Settings) -> Iterator[str]:
    """What is wrong with the multi-node flags."""
    problems = list(_node_problems(settings) if settings.nnodes > 1 else _replica_problems(settings))
    if problems:  # `local_ranks` would then mean nothing
        yield from problems
        return
    spelled = settings.spelled
    ranks = local_ranks(settings)
    if settings.node_rank >= settings.nnodes:
        yield f"{spelled('node_rank')} is not below {spelled('nnodes')}. Nodes are counted from 0."
    elif settings.headless and not ranks:
        yield "--headless with --data-parallel-size-local 0 would run nothing. Drop one of the two."
    elif ranks.start and not settings.headless:
        given = spelled("node_rank" if settings.nnodes > 1 else "data_parallel_start_rank")
        yield f"{given} needs --headless: only the first host serves the API, for all of them."
    if spans_hosts(settings) and settings.distributed_executor_backend not in ("auto", "mp"):
        given = spelled("nnodes" if settings.nnodes > 1 else "data_parallel_size_local")
        yield (
            f"{'--headless' if settings.headless else given} cannot be used with "
            f"{spelled('distributed_executor_backend')}, which places the ranks itself. Drop one of the two."
        )


def _node_problems(settings: Settings) -> Iterator[str]:
    spelled = settings.spelled
    per_node, remainder = divmod(settings.ranks, settings.nnodes)
    if remainder:
        yield (
            f"{spelled('nnodes')} does not divide the layout's {counted(settings.ranks, 'rank')}, "
            "which is the TP size times the PP size times the DP size, over all nodes."
        )
        return
    if settings.data_parallel_size_local == 0:  # a head with no ranks, beside --nnodes headless nodes
        return
    implied = {
        "data_parallel_size_local": max(per_node // settings.replica_size, 1),
        "data_parallel_start_rank": settings.node_rank * per_node // settings.replica_size,
    }
    for name, value in implied.items():
        if getattr(settings, name) not in (None, value):
            node = f"{spelled('nnodes')} {spelled('node_rank')}"
            yield f"{spelled(name)} contradicts {node}, which give {value}. Drop it."


def _replica_problems(settings: Settings) -> Iterator[str]:
    last = (settings.data_parallel_start_rank or 0) + (settings.data_parallel_size_local or 1) - 1
    if last >= settings.data_parallel_size:
        names = ("data_parallel_start_rank", "data_parallel_size_local")
        given = " ".join(settings.spelled(name) for name in names if getattr(settings, name))
        yield (
            f"{given} reaches replica {last}, and {settings.spelled('data_parallel_size')} ends at "
            f"{settings.data_parallel_size - 1}. That size counts the replicas of all hosts."
        )
