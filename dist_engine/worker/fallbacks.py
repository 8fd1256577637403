"""Kernels that start-up may replace: if one of their proofs fails on any rank, their fallbacks serve on all.

A layer takes such a kernel from `context.kernels.proven`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from dist_engine.kernels.choices import rank_choices
from dist_engine.kernels.proof import Proof
from dist_engine.kernels.registry import Kernel
from dist_engine.parallel.groups import Groups


@dataclass(frozen=True, kw_only=True)
class Trial:
    """Some kernels that pass or fail together."""

    kernels: Sequence[Kernel[..., Any]]
    proofs: Iterable[Proof]
    if_failed: str  # the log's sentence on what serves in their place
    fallback_fits_in_graphs: bool  # false if it waits for the device


def prove_or_fall_back(trial: Trial, groups: Groups, device: torch.device) -> list[str]:
    """Run a trial on all ranks, and record a failure in the rank's choices. Return the lines for the start-up log."""
    failures: list[str] = []
    for proof in trial.proofs:
        if not replace(proof, fallback=failures.append).check():
            break
    if not _has_failed_on_any_rank(bool(failures), groups, device):
        return []
    choices = rank_choices()
    choices.failed_kernels.update(kernel.triton for kernel in trial.kernels)
    if not trial.fallback_fits_in_graphs:
        choices.fit_in_graphs = False
    cause = failures[0] if failures else "A proof failed on another rank"
    return [f"{trial.if_failed} {cause}"]


def _has_failed_on_any_rank(has_failed: bool, groups: Groups, device: torch.device) -> bool:
    """Ask all the ranks that capture graphs together, which must take the same fallback."""
    flag = torch.tensor([float(has_failed)], device=device)
    for group in (groups.tp, groups.dp):
        flag = group.all_gather(flag).amax(dim=0)
    return bool(flag.item())
