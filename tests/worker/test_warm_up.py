"""Start-up launches every variant of a kernel that a later step can, or that step would wait for the compiler."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "row",
    [
        "deepseek-v3-rank",
        "qwen3.5-moe-16l-fp8",
        "qwen3-moe-12l",
        "qwen3.5-9b",
        "glm5.3-flash-rank",
        "deepseek-v4-flash-rank",
        "qwen3.8-flash-next-rank",
    ],
)
def test_no_step_needs_a_kernel_that_start_up_left_out(row):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.late_kernels", row]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    warm_up, *late = done.stdout.splitlines()
    assert int(warm_up) > 10
    assert late == []
