"""Checks a backend on one rank, in four stages: it loads, declares what is needed, accepts the calls, and computes."""

import copy
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import metadata
from typing import Any, NamedTuple

import torch

from dist_engine.attention import registry
from dist_engine.attention.backends.split import SplitBackend
from dist_engine.attention.checker.compile_ahead import compile_ahead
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
    SHARED_PREFIXES,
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
    """Return the backend if it passes, and the verdict.

    It goes as far as the failures allow, so that they are all reported at once.
    """
    verdict = Verdict(name, {"torch": str(torch.__version__)})
    loaded = [_load(part_name, verdict) for part_name in name.split("+", 1)]
    if verdict.failures:
        return None, verdict
    parts = [part for part in loaded if part]
    backend = SplitBackend(*parts) if len(parts) > 1 else parts[0]
    runnable = True
    try:
        for part in parts:
            for use in needs.uses_for(RESULTS):
                runnable &= _declares(part, use.layer, needs, verdict)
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
    """Run the probes in one shape. If that is the first failure, and a general kernel could serve, try that too."""
    before = copy.deepcopy(verdict)
    Trial(backend, use, needs, verdict).run()
    if before.failures or not verdict.failures:
        return
    note = fall_back_from_gluon(backend, use, needs, verdict)
    if note:
        verdict.failures = []
        verdict.proven = before.proven
        verdict.errors = before.errors
        verdict.notes.append(note)
        Trial(backend, use, needs, verdict).run()


def _computes(backend: AttentionBackend, needs: Requirements, verdict: Verdict) -> None:
    """Prove the shapes that every backend gets. A wrong result that only an FP8 cache brings is blamed on that."""
    if needs.device.type == "cuda":
        compile_ahead(backend, [*needs.uses_for(RESULTS), *_other_forms(backend, needs)], needs.device)
    for use in needs.uses_for(RESULTS):
        _prove(backend, use, needs, verdict)
    wrong = next((failure for failure in verdict.failures if failure.need == RESULTS), None)
    if needs.fp8_cache and wrong:
        without_fp8 = Verdict(verdict.backend)
        for use in needs.uses_for(RESULTS):
            layer = replace(use.layer, fp8_cache=False)
            Trial(backend, replace(use, layer=layer), needs, without_fp8).run()
        if not without_fp8.fails(RESULTS):
            verdict.failures.remove(wrong)
            verdict.fail(needs.fp8_cache, f"{wrong.seen}\nIt passes with a cache that is not FP8.", _NO_FP8)


def _other_forms(backend: AttentionBackend, needs: Requirements) -> list[Use]:
    """Return the forms that this backend gets because it declares them."""
    can = backend.capabilities
    declared = {
        EXPANDED: can.expanded_mla,
        KEY_RANGES: can.key_ranges,
        SHARED_PREFIXES: can.shared_prefixes,
        SPARSE: can.sparse,
    }
    return [use for need in declared if declared[need] for use in needs.uses_for(need)]


def _computes_other_forms(backend: AttentionBackend, needs: Requirements, verdict: Verdict) -> None:
    for use in _other_forms(backend, needs):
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
        backend_class = registry.find_class(name)
        library = backend_class.library
        if library:
            verdict.versions[library.distribution] = _version(library.distribution)
        elif name == "TRITON":
            verdict.versions["triton"] = _version("triton")
        backend = backend_class()
    except Refusal as refusal:  # the library is there, and the backend says what else is missing
        verdict.fail(LOADS, str(refusal))
        return None
    except (Exception, SystemExit) as error:
        verdict.fail(LOADS, f"{quote(error)}\n{_install_advice(error, library)}".strip())
        return None
    verdict.meet(LOADS)
    return backend


def _install_advice(error: BaseException, library: Library | None) -> str:
    if not _ABI_SIGNS.search(str(error)):
        return f"Install it with: {library.install}" if library else ""
    cause = f"The library was built for another torch or CUDA than torch {torch.__version__}."
    command = f": {library.install} --force-reinstall --no-deps" if library else "."
    return f"{cause} Reinstall it for this one{command}"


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
    """Check a backend's capabilities against one shape. Returns whether it can be run at all in that."""
    can = backend.capabilities
    met = []

    def require(need: Need, is_met: bool, seen: str, remedy: dict[str, Any] | None = None) -> None:
        met.append(is_met)
        if is_met:
            verdict.meet(need)
        else:
            verdict.fail(need, seen, remedy)

    device = needs.device.type
    devices = [kind for kind in ("cuda", "cpu") if kind in can.devices]
    require(Need(f"device {device}", f"--device {device}"), device in devices, f"It runs on {_listed(devices)}.")

    dtype = _dtype_name(layer.dtype)
    dtypes = [_dtype_name(kind) for kind in (torch.bfloat16, torch.float16, torch.float32) if kind in can.dtypes]
    other_dtype = {"dtype": dtypes[0]} if dtypes else None
    require(Need(f"dtype {dtype}", f"--dtype {dtype}"), dtype in dtypes, f"It takes {_listed(dtypes)}.", other_dtype)

    head_sizes = can.head_sizes or [layer.head_dim]
    need = Need(f"head size {layer.head_dim}", "the model")
    require(need, layer.head_dim in head_sizes, f"It takes {_listed(head_sizes)}.")

    block_sizes = can.block_sizes or [layer.block_size]
    need = Need(f"block size {layer.block_size}", f"--block-size {layer.block_size}")
    require(need, layer.block_size in block_sizes, f"It takes {_listed(block_sizes)}.", {"block_size": block_sizes[0]})

    if layer.latent:
        require(Need("MLA", "the model"), can.latent, "It declares no `latent` support.")
    if needs.fp8_cache:
        require(needs.fp8_cache, can.fp8_cache, "It declares no `fp8_cache` support.", _NO_FP8)
    window = needs.shortest_window
    if window:
        need = Need("sliding window", f"the model's window of {window} tokens")
        require(need, can.window, "It declares no `window` support.", {"max_model_len": window})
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
    """Why a function cannot be called with so many positional arguments and these keywords, if it cannot."""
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


class _MethodCall(NamedTuple):
    """How the engine calls one of a backend's methods."""

    function: Callable[..., Any]
    positional: int
    keyword: str  # passed only if the configuration has `need`
    need: Need | None
    advice: str  # for the backend's author, if it does not accept the keyword
    remedy: dict[str, Any]  # for the user


def _accepts(backend: AttentionBackend, needs: Requirements, verdict: Verdict) -> None:
    """Check the signatures of a backend's methods, and of the library functions that it calls."""
    plan = _MethodCall(
        function=backend.plan,
        positional=1,
        keyword="tokens_across_dp",
        need=needs.dp_metadata,
        advice="Accept `tokens_across_dp=None`. "
        "It carries num_tokens_across_dp and max_num_tokens_across_dp, and may be ignored.",
        remedy=NO_DP,
    )
    attend = _MethodCall(
        function=backend.attend,
        positional=3,
        keyword="return_lse",
        need=needs.lse,
        advice="Accept `return_lse=False`, and return the LSE if set.",
        remedy=NO_DCP,
    )
    methods = [plan, attend]
    if needs.graphs and backend.capabilities.graphs:
        methods.append(plan._replace(function=backend.refresh, positional=2))
    for method in methods:
        error = _binding_error(method.function, method.positional, [method.keyword] if method.need else [])
        if not error:
            continue
        if method.need and not _binding_error(method.function, method.positional):  # only the keyword is at fault
            verdict.fail(method.need, f"{error}\n{method.advice}", method.remedy)
        else:
            verdict.fail(CALLS, f"{error}\nGive it the signature that it has in AttentionBackend.")
    for call in backend.library_calls():
        error = _binding_error(call.function, call.positional, call.keywords)
        if error:
            verdict.fail(CALLS, f"{error}\n{library_advice(backend, verdict)}")
    verdict.meet(CALLS)
