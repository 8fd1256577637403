import subprocess
import sys

import pytest

from tests.support.processes import ROOT, environment

DRIVER = "int cuInit(int flags) { return STATUS; } int cuDeviceGetCount(int *count) { *count = 3; return 0; }"
ASK = "import sys; from dist_engine.engine.machine import count_gpus; print(count_gpus(), 'torch' in sys.modules)"


@pytest.mark.parametrize(("status", "count"), [(0, 3), (100, 0)], ids=["three GPUs", "no device"])
def test_gpus_are_counted_by_the_driver_before_torch_is_imported(tmp_path, status, count):
    build = ["cc", "-shared", "-fPIC", f"-DSTATUS={status}", "-o", tmp_path / "libcuda.so.1", "-x", "c", "-"]
    subprocess.run(build, input=DRIVER, text=True, check=True)
    (tmp_path / "torch/lib").mkdir(parents=True)  # in place of a torch that was built for CUDA
    for name in ("__init__.py", "lib/libtorch_cuda.so"):
        (tmp_path / "torch" / name).touch()
    env = environment(LD_LIBRARY_PATH=str(tmp_path), PYTHONPATH=f"{tmp_path}:{ROOT}")
    assert subprocess.check_output([sys.executable, "-c", ASK], env=env, text=True) == f"{count} False\n"
