import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def interpreter_rounds_to_fp8_as_gpus_do(monkeypatch):
    """Its own rounding loses the carry into the exponent, which makes 15.9 into 8."""
    import triton.language as tl
    from triton.runtime import interpreter

    own = interpreter._convert_float

    def convert(data, source, target, rounding):
        if target != tl.float8e4nv:
            return own(data, source, target, rounding)
        return torch.tensor(data).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", convert)
