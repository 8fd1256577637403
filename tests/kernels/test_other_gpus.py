"""Only Hopper is at hand, so the kernels are compiled for the other GPUs. COMPILE_ALL=1 takes more shapes."""

import ast
import json
import os
import subprocess
import sys
from functools import cache

import pytest

from tests.support.offline_build import SHARED_MEMORY
from tests.support.processes import ROOT, environment

pytestmark = pytest.mark.slow
TENSOR_MEMORY_COLUMNS = 512


@cache
def compiled_for(target):
    """In a process of its own, since this one may have Triton's interpreter on."""
    command = [sys.executable, "-m", "tests.support.offline_build", target, *["--all"] * ("COMPILE_ALL" in os.environ)]
    return [json.loads(line) for line in subprocess.check_output(command, env=environment(), text=True).splitlines()]


def kernels_in_the_source():
    """The functions under a `jit` decorator that plain Python names, as it must to launch them."""
    for path in (ROOT / "dist_engine/kernels/triton").rglob("*.py"):
        jitted, named = set(), set()
        for node in ast.parse(path.read_text()).body:
            if any(".jit" in ast.unparse(decorator) for decorator in getattr(node, "decorator_list", ())):
                jitted.add(node.name)
            else:
                named |= {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
        yield from (f"{path.stem}.{name}" for name in jitted & named)


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("target", SHARED_MEMORY)
def test_the_kernels_compile_and_fit_the_shared_memory(target):
    built = compiled_for(target)
    assert built and not [each for each in built if each["shared"] > SHARED_MEMORY[target]]
    assert not [each for each in built if each["tensor_memory"] > TENSOR_MEMORY_COLUMNS]


@pytest.mark.parametrize(
    ("target", "unused"),
    [
        ("sm80", ("hopper_", "fp8_rowwise.", "quantize.")),
        ("sm89", ("hopper_", "fp8_rowwise.", "quantize.")),
        ("sm90", ()),
        ("sm100", ("hopper_",)),
        ("sm120", ("hopper_",)),
    ],
)
def test_no_kernel_is_left_out(target, unused):
    """A new kernel needs a call in tests/support/launches.py."""
    wanted = {name for name in kernels_in_the_source() if not name.startswith(unused)}
    assert {each["kernel"] for each in compiled_for(target)} == wanted


def test_every_launch_says_whether_to_fuse_multiplies_and_adds():
    """Triton's default changes with 3.10."""
    assert not {each["kernel"] for each in compiled_for("sm90") if each["fp_fusion"] is None}


def test_peers_write_to_each_other_with_relaxed_stores_at_system_scope():
    built = [each for each in compiled_for("sm90") if each["kernel"].startswith("peer.")]
    assert built and all(each["relaxed_stores"] for each in built)


@pytest.mark.skipif("NEWEST_TRITON_DIR" not in os.environ, reason="needs the newest Triton, in NEWEST_TRITON_DIR")
@pytest.mark.parametrize(
    ("case", "kernel"),
    [
        ("expanded_mla", "hopper_prefill._prefill"),
        ("(128, 1, 576, 512)", "hopper_mla._decode"),
        ("moe 2048 torch.bfloat16 128", "hopper_experts._experts_gemm"),
    ],
)
def test_the_newest_triton_keeps_the_gluon_kernels(case, kernel):
    command = [sys.executable, "-m", "tests.support.offline_build", "sm90", "--only", case]
    variables = environment(PYTHONPATH=os.pathsep.join([os.environ["NEWEST_TRITON_DIR"], str(ROOT)]))
    lines = subprocess.check_output(command, env=variables, text=True).splitlines()
    assert kernel in {json.loads(line)["kernel"] for line in lines}


def test_hopper_prefills_heads_of_128_and_256_in_gluon_under_the_installed_triton():
    built = [each for each in compiled_for("sm90") if each["kernel"] == "hopper_prefill._prefill"]
    assert all(any(f"{dim}, {dim})" in each["case"] and each["wgmma"] for each in built) for dim in (128, 256))
