"""Picks the backend for all ranks, or refuses with a hint that was itself put to the test."""

import textwrap
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from msgspec import structs

from dist_engine.attention import registry
from dist_engine.attention.checker.fallbacks import graph_fallbacks
from dist_engine.attention.checker.verdict import Failure, Verdict
from dist_engine.attention.contract import AttentionBackend
from dist_engine.attention.registry import Candidates
from dist_engine.config.engine import EngineConfig
from dist_engine.config.options import flag
from dist_engine.errors import EngineFailure, Refusal

# Checks a backend under a configuration: this rank's instance if it passed, and the verdict of each rank.
Examine = Callable[[str, EngineConfig], tuple[AttentionBackend | None, dict[int, Verdict]]]


@dataclass(frozen=True)
class SelectedBackend:
    name: str
    backend: AttentionBackend
    notes: list[str]


def passes(verdicts: dict[int, Verdict]) -> bool:
    return not any(verdict.failures for verdict in verdicts.values())


def by_rank(verdicts: list[Verdict]) -> dict[int, Verdict]:
    """A gather pairs whatever each rank sends next, so one backend's verdict must not pass for another's."""
    if len(checked := _holders({rank: [verdict.backend] for rank, verdict in enumerate(verdicts)})) > 1:
        seen = "; ".join(f"{name} on {_ranks(ranks)}" for name, ranks in checked.items())
        raise EngineFailure(f"The ranks checked different backends: {seen}.", "Install one dist-engine on all nodes.")
    return dict(enumerate(verdicts))


def choose_backend(config: EngineConfig, examine: Examine, candidates: Candidates | None = None) -> SelectedBackend:
    """Every rank runs this on the same verdicts and the same candidates, so all take the same path."""
    if config.deterministic and any(layer.attention.top_k for layer in config.model.layers):
        raise Refusal(
            "--deterministic cannot run this model's sparse attention, whose sums take another order in decode than "
            "in prefill.",
            "To start, drop --deterministic and VLLM_BATCH_INVARIANT.",
        )
    named, candidates = registry.canonical(config.attention_backend), candidates or Candidates.here(config.device)
    notes, refusals = [], []
    for name in candidates.auto_order if named == "AUTO" else [named]:
        if named == "AUTO" and name in candidates.slow_to_build:
            notes.append(registry.not_tried(name))
            continue
        backend, verdicts = examine(name, config)
        if backend and passes(verdicts):
            notes += _version_notes(verdicts) + _rank_notes(verdicts) + graph_fallbacks(name, backend, config)
            return SelectedBackend(name, backend, notes)
        failure = next(failure for verdict in verdicts.values() for failure in verdict.failures)
        notes.append(f"{name} was skipped: it lacks {failure.need}: {' '.join(failure.seen.splitlines())}")
        refusals.append(_explain(name, verdicts))
        last = name, verdicts
    raise Refusal("\n\n".join(refusals), _hint(*last, config, examine, candidates))


def _ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def _holders(said: dict[int, list[str]]) -> dict[str, list[int]]:
    """From what each rank says to the ranks that say each thing."""
    holders: dict[str, list[int]] = {}
    for rank, things in said.items():
        for thing in things:
            holders.setdefault(thing, []).append(rank)
    return holders


def _where(ranks: list[int], verdicts: dict[int, Verdict]) -> str:
    return "" if len(ranks) == len(verdicts) else f" (only on {_ranks(ranks)})"


def _rank_notes(verdicts: dict[int, Verdict]) -> list[str]:
    holders = _holders({rank: verdict.notes for rank, verdict in verdicts.items()})
    return [note + _where(ranks, verdicts) for note, ranks in holders.items()]


def _version_notes(verdicts: dict[int, Verdict]) -> list[str]:
    notes = []
    for library in dict.fromkeys(name for verdict in verdicts.values() for name in verdict.versions):
        holders = _holders({rank: [verdict.versions.get(library, "unknown")] for rank, verdict in verdicts.items()})
        if len(holders) > 1:
            seen = "; ".join(f"{version} on {_ranks(ranks)}" for version, ranks in holders.items())
            notes.append(f"Ranks differ in {library}: {seen}.")
    return notes


def _explain(name: str, verdicts: dict[int, Verdict]) -> str:
    failing: dict[str, tuple[Failure, list[int]]] = {}
    for rank, verdict in verdicts.items():
        for failure in verdict.failures:
            failing.setdefault(str(failure.need), (failure, []))[1].append(rank)
    paragraphs = []
    for need, (failure, ranks) in failing.items():
        paragraphs.append(f"{need}{_where(ranks, verdicts)}\n{textwrap.indent(failure.seen, '  ')}")
    body = textwrap.indent("\n\n".join(paragraphs + _version_notes(verdicts)), "  ")
    return f"Attention backend {name} cannot run this configuration.\n\n{body}"


def _hint(
    name: str, verdicts: dict[int, Verdict], config: EngineConfig, examine: Examine, candidates: Candidates
) -> str:
    others = [
        other
        for other in candidates.known
        if other != name and other not in candidates.slow_to_build and passes(examine(other, config)[1])
    ]
    ways = []
    if others:
        flags = " or ".join(f"--attention-backend {other}" for other in others)
        ways.append(f"use {flags}, which passed every check on this machine")
    if changes := _proven_changes(name, verdicts, config, examine):
        drops = changes.pop("deterministic", None) is not None
        spelled = " ".join(flag(key) + ("" if value is True else f" {value}") for key, value in changes.items())
        ways.append(" and ".join([f"set {spelled}"] * bool(changes) + ["drop --deterministic"] * drops))
    if len(ways) == 2:
        return f"Either {ways[0]},\n  or {ways[1]}."
    return f"To start, {ways[0]}." if ways else "No other backend passes on this machine. Fix the faults above."


def _proven_changes(name: str, verdicts: dict[int, Verdict], config: EngineConfig, examine: Examine) -> dict[str, Any]:
    """Settings under which the backend passes, if there are any. One change can uncover the need for another."""
    changes: dict[str, Any] = {}
    while not passes(verdicts):
        remedies = [failure.remedy for verdict in verdicts.values() for failure in verdict.failures]
        wanted = _joined(filter(None, remedies))
        if not all(remedies) or wanted.keys() <= changes.keys():
            return {}
        changes |= wanted
        if changes.get("block_size", 0) % config.settings.cp_kv_cache_interleave_size:
            changes["cp_kv_cache_interleave_size"] = 1
        _, verdicts = examine(name, _amended(config, changes))
    return changes


def _joined(remedies: Iterable[dict[str, Any]]) -> dict[str, Any]:
    return {key: value for remedy in remedies for key, value in remedy.items()}


def _amended(config: EngineConfig, changes: dict[str, Any]) -> EngineConfig:
    longest = changes.get("max_model_len", config.max_model_len)
    return structs.replace(
        config,
        settings=replace(config.settings, **changes),
        model=config.model.within(longest),
        dtype=changes.get("dtype", config.dtype),
        max_model_len=longest,
        deterministic=changes.get("deterministic", config.deterministic),
    )
