"""The four stages on one rank: loads, declares, accepts and computes."""

import copy
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import metadata
from typing import Any

import torch

from dist_engine.attention import registry
from dist_engine.attention.backends.split import SplitBackend
from dist_engine.attention.checker.computes import NO_DCP, NO_DP, Trial, library_advice
from dist_engine.attention.checker.fallbacks import fall_back_from_gluon, form_fallbacks, kernel_fallbacks
from dist_engine.attention.checker.indexer import prove_indexer
from dist_engine.attention.checker.invariance import NOT_DETERMINISTIC, prove_invariance
from dist_engine.attention.checker.requirements import (
    CALLS,
    EXPANDED,
    INVARIANCE,
    KEY_RANGES,
    LOADS,
    RESULTS,
    SPARSE,
    Requirements,
    Use,
)
from dist_engine.attention.checker.states import prove_recurrence
from dist_engine.attention.checker.verdict import Need, Verdict
from dist_engine.attention.contract import AttentionBackend, LayerShape, Library
from dist_engine.errors import Refusal, quote

_NO_FP8 = {"kv_cache_dtype": "auto"}
_ABI_SIGNS = re.compile(r"undefined symbol|libtorch|libc10|libcudart|\bABI\b|symbol not found", re.IGNORECASE)


def check_backend(name: str, needs: Requirements) -> tuple[AttentionBackend | None, Verdict]:
    """Go as far as the failures allow, so that they are all reported at once."""
    verdict = Verdict(name, {"torch": str(torch.__version__)})
    parts = [part for half in name.split("+", 1) if (part := _load(half, verdict))]
    if verdict.failures:
        return None, verdict
    backend = SplitBackend(*parts) if len(parts) > 1 else parts[0]
    basic = needs.uses_for(RESULTS)
    try:
        runnable = all([_declares(part, use.layer, needs, verdict) for part in parts for use in basic])  # noqa: C419
        _declares_sparse(backend, needs, verdict)
        for part in parts:
            _accepts(part, needs, verdict)
    except Exception as error:  # a plugin's declarations can be anything
        verdict.fail(CALLS, f"Its `capabilities` or `library_calls` cannot be read: {quote(error)}")
        return None, verdict
    if runnable and not verdict.fails(CALLS):
        try:
            _computes(backend, needs, verdict)
            if not verdict.failures:
                _computes_other_forms(backend, needs, verdict)
                _computes_the_same_bits(backend, needs, verdict)
        except Exception as error:  # a kernel's fault on a GPU shows later, and in every call from then on
            verdict.fail(RESULTS, f"The device failed during the probes: {quote(error)}")
    if verdict.failures:
        return None, verdict
    verdict.notes += kernel_fallbacks(name, needs) + form_fallbacks(name, backend, needs)
    return backend, verdict


def _prove(backend: AttentionBackend, use: Use, needs: Requirements, verdict: Verdict) -> None:
    before = copy.deepcopy(verdict)
    Trial(backend, use, needs, verdict).run()
    if verdict.failures and not before.failures and (note := fall_back_from_gluon(backend, use, needs, verdict)):
        verdict.failures, verdict.proven, verdict.errors = [], before.proven, before.errors
        verdict.notes.append(note)
        Trial(backend, use, needs, verdict).run()


def _computes(backend: AttentionBackend, needs: Requirements, verdict: Verdict) -> None:
    for use in needs.uses_for(RESULTS):
        _prove(backend, use, needs, verdict)
    wrong = next((failure for failure in verdict.failures if failure.need == RESULTS), None)
    if needs.fp8_cache and wrong:
        plain = Verdict(verdict.backend)
        for use in needs.uses_for(RESULTS):
            Trial(backend, replace(use, layer=replace(use.layer, fp8_cache=False)), needs, plain).run()
        if not plain.fails(RESULTS):
            verdict.failures.remove(wrong)
            verdict.fail(needs.fp8_cache, f"{wrong.seen}\nIt passes with a cache that is not FP8.", _NO_FP8)


def _computes_other_forms(backend: AttentionBackend, needs: Requirements, verdict: Verdict) -> None:
    """Prove the forms that a backend gets only if it declares them."""
    can = backend.capabilities
    for need, is_declared in ((EXPANDED, can.expanded_mla), (KEY_RANGES, can.key_ranges), (SPARSE, can.sparse)):
        if is_declared:
            for use in needs.uses_for(need):
                _prove(backend, use, needs, verdict)
    for indexer in needs.indexers:
        prove_indexer(backend, indexer, needs.device, verdict)


def _computes_the_same_bits(backend: AttentionBackend, needs: Requirements, verdict: Verdict) -> None:
    for use in needs.uses_for(RESULTS):
        if use.layer.batch_invariant:
            prove_invariance(backend, use, needs, verdict)
    if needs.recurrence:
        prove_recurrence(needs.recurrence, needs.device, verdict)


def _load(name: str, verdict: Verdict) -> AttentionBackend | None:
    library: Library | None = None
    try:
        kind = registry.find_class(name)
        if library := kind.library:
            verdict.versions[library.distribution] = _version(library.distribution)
        elif name == "TRITON":
            verdict.versions["triton"] = _version("triton")
        backend = kind()
    except Refusal as refusal:  # the library is there, and the backend says what else is missing
        verdict.fail(LOADS, str(refusal))
        return None
    except (Exception, SystemExit) as error:
        advice = f"Install it with: {library.install}" if library else ""
        if _ABI_SIGNS.search(str(error)):
            advice = f"The library was built for another torch or CUDA than torch {torch.__version__}. Reinstall it"
            advice += f" for this one: {library.install} --force-reinstall --no-deps" if library else " for this one."
        verdict.fail(LOADS, f"{quote(error)}\n{advice}".strip())
        return None
    verdict.meet(LOADS)
    return backend


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"


def _listed(values: Sequence[Any]) -> str:
    if isinstance(values, range) and len(values) > 3:
        return f"{values[0]}, {values[1]}, ... {values[-1]}"
    return ", ".join(map(str, values))


def _declares(backend: AttentionBackend, layer: LayerShape, needs: Requirements, verdict: Verdict) -> bool:
    """Returns whether the backend can be run at all in this shape."""
    can = backend.capabilities

    def require(need: Need, met: bool, seen: str, remedy: dict[str, Any] | None = None) -> bool:
        verdict.meet(need) if met else verdict.fail(need, seen, remedy)
        return met

    device, dtype = needs.device.type, _dtype_name(layer.dtype)
    devices = [kind for kind in ("cuda", "cpu") if kind in can.devices]
    dtypes = [_dtype_name(kind) for kind in (torch.bfloat16, torch.float16, torch.float32) if kind in can.dtypes]
    heads, blocks = can.head_sizes or [layer.head_dim], can.block_sizes or [layer.block_size]
    met = [
        require(Need(f"device {device}", f"--device {device}"), device in devices, f"It runs on {_listed(devices)}."),
        require(
            Need(f"dtype {dtype}", f"--dtype {dtype}"),
            dtype in dtypes,
            f"It takes {_listed(dtypes)}.",
            {"dtype": dtypes[0]} if dtypes else None,
        ),
        require(
            Need(f"head size {layer.head_dim}", "the model"), layer.head_dim in heads, f"It takes {_listed(heads)}."
        ),
        require(
            Need(f"block size {layer.block_size}", f"--block-size {layer.block_size}"),
            layer.block_size in blocks,
            f"It takes {_listed(blocks)}.",
            {"block_size": blocks[0]},
        ),
    ]
    if layer.latent:
        met.append(require(Need("MLA", "the model"), can.latent, "It declares no `latent` support."))
    if needs.fp8_cache:
        met.append(require(needs.fp8_cache, can.fp8_cache, "It declares no `fp8_cache` support.", _NO_FP8))
    if window := needs.shortest_window:
        need = Need("sliding window", f"the model's window of {window} tokens")
        met.append(require(need, can.window, "It declares no `window` support.", {"max_model_len": window}))
    if layer.batch_invariant and not can.batch_invariant:
        verdict.fail(INVARIANCE, "It declares no `batch_invariant` support.", NOT_DETERMINISTIC)
        return False
    if needs.lse and not can.lse:
        verdict.fail(needs.lse, "It does not return the LSE: its capabilities do not say `lse=True`.", NO_DCP)
    return all(met)


def _declares_sparse(backend: AttentionBackend, needs: Requirements, verdict: Verdict) -> None:
    if needs.uses_for(SPARSE) and not backend.capabilities.sparse:
        verdict.fail(SPARSE, "It declares no `sparse` support.")


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _binding_error(function: Callable[..., Any], positional: int, keywords: Sequence[str] = ()) -> str | None:
    try:
        signature = inspect.signature(function)
    except ValueError:  # a compiled function may have none, and then shows its mismatch when it is run
        return None
    try:
        signature.bind(*[None] * positional, **dict.fromkeys(keywords))
    except TypeError as error:
        bare = signature.replace(
            parameters=[item.replace(annotation=item.empty) for item in signature.parameters.values()],
            return_annotation=signature.empty,
        )
        call = f"{positional} positional arguments" + "".join(f", {name}=" for name in keywords)
        return f"{getattr(function, '__qualname__', function)}{bare} cannot take {call}: {quote(error)}"
    return None


def _accepts(backend: AttentionBackend, needs: Requirements, verdict: Verdict) -> None:
    dp_advice = (
        "Accept `tokens_across_dp=None`. "
        "It carries num_tokens_across_dp and max_num_tokens_across_dp, and may be ignored."
    )
    calls: list[tuple[Callable[..., Any], int, Need | None, str, str, dict[str, Any]]] = [
        (backend.plan, 1, needs.dp_metadata, "tokens_across_dp", dp_advice, NO_DP),
        (backend.attend, 3, needs.lse, "return_lse", "Accept `return_lse=False`, and return the LSE if set.", NO_DCP),
    ]
    if needs.graphs and backend.capabilities.graphs:
        calls.append((backend.refresh, 2, needs.dp_metadata, "tokens_across_dp", dp_advice, NO_DP))
    for function, positional, need, keyword, advice, remedy in calls:
        error = _binding_error(function, positional, [keyword] if need else [])
        if error and need and not _binding_error(function, positional):
            verdict.fail(need, f"{error}\n{advice}", remedy)
        elif error:
            verdict.fail(CALLS, f"{error}\nGive it the signature that it has in AttentionBackend.")
    for call in backend.library_calls():
        if error := _binding_error(call.function, call.positional, call.keywords):
            verdict.fail(CALLS, f"{error}\n{library_advice(backend, verdict)}")
    verdict.meet(CALLS)
