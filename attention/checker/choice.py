"""Picks the backend for all ranks, or refuses with a hint that was itself put to the test."""

import textwrap
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from msgspec import structs

from dist_engine.attention import registry
from dist_engine.attention.checker.verdict import Failure, Verdict
from dist_engine.attention.contract import AttentionBackend
from dist_engine.config.engine import EngineConfig
from dist_engine.config.options import flag
from dist_engine.errors import Refusal

# Checks a backend under a configuration: this rank's instance if it passed, and the verdict of each rank.
Examine = Callable[[str, EngineConfig], tuple[AttentionBackend | None, dict[int, Verdict]]]


@dataclass(frozen=True)
class SelectedBackend:
    name: str
    backend: AttentionBackend
    notes: list[str]


def passes(verdicts: dict[int, Verdict]) -> bool:
    return not any(verdict.failures for verdict in verdicts.values())


def choose_backend(config: EngineConfig, examine: Examine, order: list[str] | None = None) -> SelectedBackend:
    """Every rank runs this on the same verdicts and the same `order` for auto, so all take the same path."""
    named = registry.canonical(config.attention_backend)
    notes, refusals = [], []
    for name in (order or registry.auto_order(config.device)) if named == "AUTO" else [named]:
        if named == "AUTO" and registry.builds_for_minutes(name, config.device):
            notes.append(registry.not_tried(name))
            continue
        backend, verdicts = examine(name, config)
        if backend and passes(verdicts):
            return SelectedBackend(name, backend, notes + _version_notes(verdicts))
        failure = next(failure for verdict in verdicts.values() for failure in verdict.failures)
        notes.append(f"{name} was skipped: it lacks {failure.need}: {' '.join(failure.seen.splitlines())}")
        refusals.append(_explain(name, verdicts))
        last = name, verdicts
    raise Refusal("\n\n".join(refusals), _hint(*last, config, examine))


def _ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def _version_notes(verdicts: dict[int, Verdict]) -> list[str]:
    notes = []
    for library in dict.fromkeys(name for verdict in verdicts.values() for name in verdict.versions):
        holders: dict[str, list[int]] = {}
        for rank, verdict in verdicts.items():
            holders.setdefault(verdict.versions.get(library, "unknown"), []).append(rank)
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
        where = "" if len(ranks) == len(verdicts) else f" (only on {_ranks(ranks)})"
        paragraphs.append(f"{need}{where}\n{textwrap.indent(failure.seen, '  ')}")
    body = textwrap.indent("\n\n".join(paragraphs + _version_notes(verdicts)), "  ")
    return f"Attention backend {name} cannot run this configuration.\n\n{body}"


def _hint(name: str, verdicts: dict[int, Verdict], config: EngineConfig, examine: Examine) -> str:
    others = [
        other
        for other in registry.known_names()
        if other != name and not registry.builds_for_minutes(other, config.device) and passes(examine(other, config)[1])
    ]
    ways = []
    if others:
        flags = " or ".join(f"--attention-backend {other}" for other in others)
        ways.append(f"use {flags}, which passed every check on this machine")
    if changes := _proven_changes(name, verdicts, config, examine):
        spelled = (flag(key) + ("" if value is True else f" {value}") for key, value in changes.items())
        ways.append(f"set {' '.join(spelled)}")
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
    )
