import subprocess
import sys

import pytest

from tests.support.processes import ROOT, environment

DRIVER = "int cuInit(int flags) { return STATUS; } int cuDeviceGetCount(int *count) { *count = 3; return 0; }"
ASK = """
import sys
from dist_engine.launch import machine
machine._DEVICE_FILES = sys.argv[1] + "/nvidia[0-9]*"
print(machine.count_gpus(), "torch" in sys.modules)
"""


def ask(folder, status, has_device):
    """With a stand-in for the driver, whose statuses are those of cuda.h. With None, it cannot be loaded."""
    build = ["cc", "-shared", "-fPIC", f"-DSTATUS={status}", "-o", folder / "libcuda.so.1", "-x", "c", "-"]
    if status is None:
        (folder / "libcuda.so.1").write_text("no library")
    else:
        subprocess.run(build, input=DRIVER, text=True, check=True)
    (folder / "torch/lib").mkdir(parents=True)  # in place of a torch that was built for CUDA
    for name in ("torch/__init__.py", "torch/lib/libtorch_cuda.so", "nvidia0" if has_device else "nvidiactl"):
        (folder / name).touch()
    env = environment(LD_LIBRARY_PATH=str(folder), PYTHONPATH=f"{folder}:{ROOT}", CUDA_VISIBLE_DEVICES="0,1,2")
    return subprocess.run([sys.executable, "-c", ASK, folder], env=env, text=True, capture_output=True)


@pytest.mark.parametrize(
    ("status", "count"), [(0, 3), (100, 0), (34, 0), (None, 0)], ids=["three GPUs", "no device", "a stub", "no driver"]
)
def test_gpus_are_counted_by_the_driver_before_torch_is_imported(tmp_path, status, count):
    assert ask(tmp_path, status, has_device=count > 0).stdout == f"{count} False\n"


@pytest.mark.parametrize(("status", "named"), [(None, "LD_LIBRARY_PATH"), (34, "stub"), (803, "CUDA error 803")])
def test_a_gpu_whose_driver_is_broken_is_refused_and_not_taken_for_a_cpu(tmp_path, status, named):
    error = ask(tmp_path, status, has_device=True).stderr.partition("Refusal: ")[2]
    assert named in error and "--device cpu" in error
