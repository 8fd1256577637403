"""Chooses one backend for all ranks, or refuses. A refusal suggests only what has passed the checks."""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from msgspec import structs

from dist_engine.attention import registry
from dist_engine.attention.checker.fallbacks import graph_fallbacks
from dist_engine.attention.checker.verdict import Verdict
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
    """The gathered verdicts by rank, if all are of one backend.

    That is checked, since a gather pairs whatever each rank sends next.
    """
    checked = _ranks_saying({rank: [verdict.backend] for rank, verdict in enumerate(verdicts)})
    if len(checked) > 1:
        seen = "; ".join(f"{name} on {_ranks(ranks)}" for name, ranks in checked.items())
        raise EngineFailure(f"The ranks checked different backends: {seen}.", "Install one dist-engine on all nodes.")
    return dict(enumerate(verdicts))


def choose_backend(config: EngineConfig, examine: Examine, candidates: Candidates | None = None) -> SelectedBackend:
    """The named backend, or under `auto` the first that passes on every rank.

    Every rank runs this on the same verdicts and the same candidates, so all take the same path.
    """
    if config.deterministic and any(layer.attention.top_k for layer in config.model.layers):
        raise Refusal(
            "--deterministic cannot run this model's sparse attention, whose sums take another order in decode than "
            "in prefill.",
            "To start, drop --deterministic and VLLM_BATCH_INVARIANT.",
        )
    named = registry.canonical(config.attention_backend)
    candidates = candidates or Candidates.here(config.device)
    is_auto = named == "AUTO"
    notes = []
    failed: dict[str, dict[int, Verdict]] = {}
    for name in candidates.auto_order if is_auto else [named]:
        if is_auto and name in candidates.slow_to_build:
            notes.append(registry.not_tried(name))
            continue
        backend, verdicts = examine(name, config)
        if backend and passes(verdicts):
            notes += _version_notes(verdicts) + _rank_notes(verdicts) + graph_fallbacks(name, backend, config)
            return SelectedBackend(name, backend, notes)
        failure = next(failure for verdict in verdicts.values() for failure in verdict.failures)
        notes.append(f"{name} was skipped: it lacks {failure.need}: {' '.join(failure.seen.splitlines())}")
        failed[name] = verdicts

    explanations = [_explain(name, verdicts) for name, verdicts in failed.items()]
    last = list(failed)[-1]
    raise Refusal("\n\n".join(explanations), _hint(last, failed[last], config, examine, candidates))


def _ranks(ranks: list[int]) -> str:
    noun = "ranks" if len(ranks) > 1 else "rank"
    return f"{noun} {', '.join(map(str, ranks))}"


def _ranks_saying(said: dict[int, list[str]]) -> dict[str, list[int]]:
    """From the texts that each rank reports to the ranks that report each text."""
    ranks: dict[str, list[int]] = {}
    for rank, texts in said.items():
        for text in texts:
            ranks.setdefault(text, []).append(rank)
    return ranks


def _where(ranks: list[int], verdicts: dict[int, Verdict]) -> str:
    return "" if len(ranks) == len(verdicts) else f" (only on {_ranks(ranks)})"


def _rank_notes(verdicts: dict[int, Verdict]) -> list[str]:
    ranks_by_note = _ranks_saying({rank: verdict.notes for rank, verdict in verdicts.items()})
    return [note + _where(ranks, verdicts) for note, ranks in ranks_by_note.items()]


def _version_notes(verdicts: dict[int, Verdict]) -> list[str]:
    """A note for each library of which the ranks have different versions."""
    notes = []
    libraries = [library for verdict in verdicts.values() for library in verdict.versions]
    for library in dict.fromkeys(libraries):
        versions = {rank: [verdict.versions.get(library, "unknown")] for rank, verdict in verdicts.items()}
        ranks_by_version = _ranks_saying(versions)
        if len(ranks_by_version) > 1:
            seen = "; ".join(f"{version} on {_ranks(ranks)}" for version, ranks in ranks_by_version.items())
            notes.append(f"Ranks differ in {library}: {seen}.")
    return notes


def _explain(name: str, verdicts: dict[int, Verdict]) -> str:
    """A paragraph for each need that a backend fails, with what the first such rank saw."""
    first_seen: dict[str, str] = {}
    failing_ranks: dict[str, list[int]] = {}
    for rank, verdict in verdicts.items():
        for failure in verdict.failures:
            need = str(failure.need)
            first_seen.setdefault(need, failure.seen)
            failing_ranks.setdefault(need, []).append(rank)
    paragraphs = []
    for need, ranks in failing_ranks.items():
        paragraphs.append(f"{need}{_where(ranks, verdicts)}\n{textwrap.indent(first_seen[need], '  ')}")
    body = textwrap.indent("\n\n".join(paragraphs + _version_notes(verdicts)), "  ")
    return f"Attention backend {name} cannot run this configuration.\n\n{body}"


def _hint(
    name: str, verdicts: dict[int, Verdict], config: EngineConfig, examine: Examine, candidates: Candidates
) -> str:
    """The ways to start that pass the checks: another backend, or other settings for this one."""
    others = []
    for other in candidates.known:
        if other == name or other in candidates.slow_to_build:
            continue
        _, other_verdicts = examine(other, config)
        if passes(other_verdicts):
            others.append(other)
    ways = []
    if others:
        flags = " or ".join(f"--attention-backend {other}" for other in others)
        ways.append(f"use {flags}, which passed every check on this machine")
    changes = _proven_changes(name, verdicts, config, examine)
    if changes:
        ways.append(_spelled(changes))
    if len(ways) == 2:
        return f"Either {ways[0]},\n  or {ways[1]}."
    return f"To start, {ways[0]}." if ways else "No other backend passes on this machine. Fix the faults above."


def _spelled(changes: dict[str, Any]) -> str:
    """Changes of the settings, as advice about flags."""
    flags = []
    for key, value in changes.items():
        if key != "deterministic":
            flags.append(flag(key) if value is True else f"{flag(key)} {value}")
    actions = [f"set {' '.join(flags)}"] if flags else []
    if "deterministic" in changes:
        actions.append("drop --deterministic")
    return " and ".join(actions)


def _proven_changes(name: str, verdicts: dict[int, Verdict], config: EngineConfig, examine: Examine) -> dict[str, Any]:
    """Settings under which the backend passes, if there are any. One change can uncover the need for another."""
    changes: dict[str, Any] = {}
    while not passes(verdicts):
        wanted: dict[str, Any] = {}
        for verdict in verdicts.values():
            for failure in verdict.failures:
                if not failure.remedy:
                    return {}
                wanted |= failure.remedy
        if wanted.keys() <= changes.keys():  # they have all been tried
            return {}
        changes |= wanted
        if changes.get("block_size", 0) % config.settings.cp_kv_cache_interleave_size:
            changes["cp_kv_cache_interleave_size"] = 1
        _, verdicts = examine(name, _amended(config, changes))
    return changes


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
