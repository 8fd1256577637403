import json

import pytest

LLAMA = {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1, "num_attention_heads": 6, "vocab_size": 64}
LLAMA |= {"hidden_size": 48, "intermediate_size": 64, "max_position_embeddings": 32768}


@pytest.fixture
def model_m(tmp_path, monkeypatch):
    """Makes `m` a folder with a config.json, since a refusal reads the model, and would look for `m` on the hub."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    (folder := tmp_path / "m").mkdir()
    (folder / "config.json").write_text(json.dumps(LLAMA))
    return folder
