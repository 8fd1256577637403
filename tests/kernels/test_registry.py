import inspect

import pytest

from dist_engine.kernels import registry

KERNELS = {name: each for name, each in vars(registry).items() if isinstance(each, registry.Kernel)}


@pytest.mark.parametrize("name", KERNELS)
def test_each_implementation_exists_and_takes_its_references_arguments(name):
    kernel = KERNELS[name]
    names = [list(inspect.signature(each).parameters) for each in (kernel.reference, kernel.on_gpu, kernel.on_cpu)]
    assert names[0] == names[1] == names[2] and kernel.on_gpu is not kernel.reference


def test_a_kernel_that_has_moved_is_an_error_and_no_silent_fallback():
    with pytest.raises(ImportError):
        registry.Kernel(registry.rms_norm.reference, triton="renamed:rms_norm").on_gpu  # noqa: B018
