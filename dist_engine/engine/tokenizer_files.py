"""Loads a checkpoint's tokenizer files as one of transformers' tokenizers, backed by the `tokenizers` library.

transformers is imported inside the functions. That takes seconds, which are spent while the ranks load.
"""

from pathlib import Path
from typing import Any

from dist_engine.config.engine import EngineConfig
from dist_engine.config.files import ModelFiles
from dist_engine.config.settings import Settings
from dist_engine.engine.kimi_tokenizer import load_kimi_tokenizer
from dist_engine.errors import Refusal, quote
from dist_engine.transformers_lock import importing_transformers


def load_tokenizer(config: EngineConfig) -> Any:
    """The model's tokenizer, or the one that `--tokenizer` names."""
    settings = config.settings
    files = config.files
    adapter = config.lora.default if config.lora else None
    if adapter and adapter.find("tokenizer.json"):  # which can have the chat template that it was trained with
        files = adapter
    if settings.tokenizer:
        files = ModelFiles(settings.tokenizer, download_dir=files.download_dir, offline=files.offline)
    with importing_transformers:
        try:
            tokenizer = _load(files, settings)
            # Given only a config.json, transformers makes up a tokenizer that has nothing but special tokens.
            if tokenizer.backend_tokenizer.get_vocab_size() <= len(tokenizer.all_special_ids) + 1:
                raise FileNotFoundError("there are no tokenizer files")
            if not tokenizer.chat_template:  # a multimodal model can keep it among its processor's files
                of_processor = files.read_json("chat_template.json")
                if of_processor:
                    tokenizer.chat_template = of_processor["chat_template"]
        except Exception as error:
            raise Refusal(
                f"Cannot load the tokenizer of {files.name!r}. {quote(error).splitlines()[0]}",
                "Name another with --tokenizer, allow its own code with --trust-remote-code, "
                "or work in token ids with --skip-tokenizer-init.",
            ) from None
    return tokenizer


def _load(files: ModelFiles, settings: Settings) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    tekken = files.find("tekken.json") if settings.tokenizer_mode == "mistral" else None
    if tekken:
        return _load_tekken(tekken, chat_template=None)
    kimi = load_kimi_tokenizer(files)
    if kimi:
        return kimi
    location = {"revision": files.revision, "cache_dir": files.download_dir, "local_files_only": files.offline}
    if not _has_own_class(files):
        if files.find("tokenizer.json"):
            # AutoTokenizer would keep only the file's vocabulary, and take the rest of the pipeline from the class
            # that tokenizer_config.json names. Many checkpoints name a class that splits text in another way.
            return PreTrainedTokenizerFast.from_pretrained(files.name, **location)
        tekken = files.find("tekken.json")
        if tekken:
            return _load_tekken(tekken, _saved_chat_template(files))
    return AutoTokenizer.from_pretrained(files.name, trust_remote_code=settings.trust_remote_code, **location)


def _has_own_class(files: ModelFiles) -> bool:
    """Whether the class that tokenizer_config.json names is a fast tokenizer in the checkpoint's own code."""
    config = files.read_json("tokenizer_config.json") or {}
    auto_map = config.get("auto_map") or {}
    classes = auto_map.get("AutoTokenizer") if isinstance(auto_map, dict) else auto_map
    _, fast_class = classes or (None, None)
    if not fast_class:
        return False
    named = config.get("tokenizer_class") or ""
    return fast_class.removesuffix("Fast").endswith(f".{named.removesuffix('Fast')}")


def _saved_chat_template(files: ModelFiles) -> str | None:
    path = files.find("chat_template.jinja")
    if path:
        return path.read_text("utf-8-sig")
    for filename in ("tokenizer_config.json", "chat_template.json"):
        saved = files.read_json(filename) or {}
        if saved.get("chat_template"):
            return saved["chat_template"]
    return None


def _load_tekken(path: Path, chat_template: str | None) -> Any:
    """Mistral's tekken.json. Without a `chat_template`, chats take the format that the file's version stands for."""
    from transformers.integrations.mistral import convert_tekken_tokenizer

    if chat_template is None:
        from mistral_common.integrations.chat_templates.chat_templates import convert_tokenizer_to_chat_template

        chat_template = convert_tokenizer_to_chat_template(path)
    tokenizer = convert_tekken_tokenizer(str(path), chat_template)
    tokenizer.add_bos_token = True  # as Mistral's own tokenizer begins a prompt
    return tokenizer
