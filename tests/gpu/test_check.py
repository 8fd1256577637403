import json
from importlib.util import find_spec

import pytest

from tests.support.devices import gpus_for
from tests.support.processes import run_command

pytestmark = pytest.mark.gpu
LIBRARIES = {"TORCH": "torch", "TRITON": "triton", "FLASH_ATTN": "flash_attn", "FLASHINFER": "flashinfer"}
SHAPE = {"model_type": "llama", "hidden_size": 3584, "num_attention_heads": 28, "num_key_value_heads": 4}
SHAPE |= {"intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 64}


def check(folder, backend, *flags):
    (folder / "config.json").write_text(json.dumps(SHAPE))
    done = run_command("check", folder, "--json", "-tp", 2, "-dcp", 2, "-dp", 2, "--attention-backend", backend, *flags)
    return done.returncode, json.loads(done.stdout)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_installed_backend_passes(tmp_path, dtype):
    installed = {name for name, library in LIBRARIES.items() if find_spec(library)}
    status, report = check(tmp_path, "FLASHINFER" if "FLASHINFER" in installed else "auto", "--dtype", dtype)
    print(*((each["name"], dtype, each["errors"], each["seconds"]) for each in report["backends"]), sep="\n")
    assert status == 0
    assert installed <= {each["name"] for each in report["backends"] if each["passed"]}


@pytest.mark.skipif(not find_spec("flashinfer"), reason="needs flashinfer")
def test_flashinfer_without_its_conversion_from_base_2_is_refused(tmp_path):
    status, report = check(tmp_path, "tests.support.backends:UnconvertedFlashInfer", "--dtype", "bfloat16")
    assert status == 2
    assert "it is in base 2" in report["refusal"]


@pytest.mark.parametrize(
    ("ranks", "layout"), [(2, ["-tp", 2, "-dcp", 2]), (4, ["-pp", 2, "-tp", 2]), (2, ["-dp", 2, "-ep"])], ids=str
)
def test_a_layout_passes_the_distributed_check_in_graphs_at_real_widths(tmp_path, ranks, layout):
    sizes = {"hidden_size": 2048, "intermediate_size": 6144, "moe_intermediate_size": 768, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 32, "num_experts": 128, "num_experts_per_tok": 8, "mlp_only_layers": [0]}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_moe", "vocab_size": 151936, **sizes}))
    gpus = gpus_for(ranks)
    done = run_command("check", tmp_path, "--distributed", "--json", "--device-ids", ",".join(map(str, gpus)), *layout)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert [rank["device"] for rank in report["ranks"]] == [f"cuda:{gpu}" for gpu in gpus]
    assert report["model"]["graphs"] and report["collectives"] and report["links"]
