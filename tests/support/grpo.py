"""Trains an adapter with TRL's GRPOTrainer against a server: python -m tests.support.grpo MODEL URL FOLDER.

It leaves the trainer's log in FOLDER/log.json, and in routes.json what TRL's client reads from its two routes.
"""

import json
import sys
from pathlib import Path

# TRL imports these names, and calls none of them while it sends only adapters.
_VLLM_NAMES = {
    "__init__": "LLM RequestOutput SamplingParams",
    "sampling_params": "StructuredOutputsParams",
    "utils/network_utils": "get_ip get_open_port",
    "distributed/weight_transfer/base": "ParamMeta WeightSource",
    "distributed/weight_transfer/clients": "HTTPVLLMWeightSyncClient",
    "distributed/weight_transfer/nccl_common": "trainer_init",
    "distributed/weight_transfer/nccl_engine": "NCCLTrainerInitInfo NCCLTrainerWeightTransferEngine",
    "distributed/weight_transfer/packed_tensor": "packed_nccl_broadcast_producer",
}


def write_empty_vllm(folder):
    for module, names in _VLLM_NAMES.items():
        path = folder / "vllm" / f"{module}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(f"class {name}: pass\n" for name in names.split()))
    (folder / "vllm-0.35.0.dist-info").mkdir()
    (folder / "vllm-0.35.0.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: vllm\nVersion: 0.35.0\n")


def count_letters(completions, **_):
    return [float(sum(map(str.isalpha, text))) for text in completions]


def main(model, url, folder):
    folder = Path(folder)
    write_empty_vllm(folder / "packages")
    sys.path.insert(0, str(folder / "packages"))
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    config = GRPOConfig(
        output_dir=str(folder / "output"),
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=url,
        max_steps=3,
        num_generations=4,
        per_device_train_batch_size=4,
        max_completion_length=8,
        temperature=0.8,
        learning_rate=5e-3,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
        report_to="none",
        save_strategy="no",
    )
    prompts = Dataset.from_dict({"prompt": ["The sky is", "My favourite animal is", "Once upon a time"]})
    adapter = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    trainer = GRPOTrainer(model, count_letters, config, train_dataset=prompts, peft_config=adapter)
    trainer.train()
    (folder / "log.json").write_text(json.dumps(trainer.state.log_history))
    client = trainer.vllm_generation.vllm_client
    replies = [client.generate([[1, 2, 3]], temperature=0, return_sampling_mask=mask) for mask in (False, True)]
    (folder / "routes.json").write_text(json.dumps(replies))


if __name__ == "__main__":
    main(*sys.argv[1:])
