"""A checkpoint's files, in a folder or on the hub. Only what is asked for is downloaded."""

import itertools
import json
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from msgspec import Struct, structs

from dist_engine.errors import Refusal, quote

WEIGHT_FILES = {"safetensors": "model.safetensors", "pt": "pytorch_model.bin"}  # by --load-format
ADAPTER_CONFIG = "adapter_config.json"
_HUB_NAME = re.compile(r"[\w-][\w.-]*(/[\w.-]+)?")
_NAME_HINT = (
    "Give a folder that holds config.json, or a name on the hub such as HuggingFaceTB/SmolLM2-135M-Instruct. "
    "A private model needs HF_TOKEN."
)


class WeightFiles(Struct, frozen=True):
    """A checkpoint's weight files on this host."""

    paths: list[Path]
    index: dict[str, str]  # each tensor's file, as the index names it. Empty if there is one file and no index.


class ModelFiles(Struct, frozen=True):
    """Where a checkpoint is, and the way to read its files."""

    name: str  # a folder, or a name on the hub
    revision: str | None = None
    download_dir: str | None = None
    offline: bool = False  # the hub could not be asked at the start, so a file that is not cached counts as absent

    @property
    def _is_on_hub(self) -> bool:
        return not Path(self.name).expanduser().exists() and bool(_HUB_NAME.fullmatch(self.name))

    def find(self, filename: str) -> Path | None:
        """The file on this host, downloaded if need be, or None if the checkpoint has no such file."""
        folder = Path(self.name).expanduser()
        if folder.is_dir():
            path = folder / filename
            return path if path.is_file() else None
        if not self._is_on_hub:
            raise Refusal(f"Model {self.name!r} is not a folder.", _NAME_HINT)
        return self._cached(filename) if self.offline else self._download(filename)

    def find_without_download(self, filename: str) -> Path | None:
        return structs.replace(self, offline=True).find(filename)

    def _cached(self, filename: str) -> Path | None:
        # Imported late, since a model in a folder has no use for the hub client.
        from huggingface_hub import try_to_load_from_cache

        try:
            found = try_to_load_from_cache(self.name, filename, cache_dir=self.download_dir, revision=self.revision)
        except ValueError:  # no valid name, which the download will say
            return None
        return Path(found) if isinstance(found, str) else None

    def _download(self, filename: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download, is_offline_mode

        try:
            return Path(hf_hub_download(self.name, filename, revision=self.revision, cache_dir=self.download_dir))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.GatedRepoError:
            hint = "Accept its terms on the hub, and set HF_TOKEN to a token of that account."
            raise Refusal(f"Model {self.name!r} is gated.", hint) from None
        except errors.RevisionNotFoundError:
            raise Refusal(f"Model {self.name!r} has no --revision {self.revision}.") from None
        except Exception as error:  # the client raises its own errors, its HTTP library's and the system's
            # A mirror's 404 can lack the header by which the client knows that a file is absent.
            response = getattr(error.__cause__, "response", None)
            absent = getattr(response, "status_code", None) == 404
            if absent and not isinstance(error, errors.RepositoryNotFoundError):
                return None
            if is_offline_mode() and filename != "config.json":
                return None
            seen = quote(error).splitlines()[0]
            raise Refusal(f"Cannot get {filename} of model {self.name!r}. {seen}", _NAME_HINT) from None

    def pinned(self) -> "ModelFiles":
        """The same files at one commit, so that every rank reads the same ones, and from its cache."""
        files, adapter = self.pinned_with_adapter()
        if adapter:
            hint = "Merge it into its base model, as PEFT's merge_and_unload does, and use the result."
            raise Refusal(
                f"Model {self.name!r} holds a PEFT adapter ({ADAPTER_CONFIG}), which cannot be used here.", hint
            )
        return files

    def pinned_with_adapter(self) -> tuple["ModelFiles", "ModelFiles | None"]:
        """As `pinned`, with no adapter. If these are an adapter's files: its base model's, pinned, and its own.

        As in transformers, a config beside the adapter wins over the base model that the adapter names.
        """
        is_cached = self._is_on_hub and any(map(self._cached, ("config.json", ADAPTER_CONFIG)))
        files = structs.replace(self, offline=is_cached and self._hub_is_down())
        adapter_config = files.read_json(ADAPTER_CONFIG)
        if adapter_config is None:
            return files._pin(), None
        if files.find("config.json"):
            return files._pin(), files
        base_name = adapter_config.get("base_model_name_or_path")
        if not base_name or not isinstance(base_name, str):
            hint = "Serve its base model, with --enable-lora --lora-modules NAME=PATH."
            raise Refusal(f"Model {self.name!r} is a PEFT adapter that has no base_model_name_or_path.", hint)
        base = ModelFiles(base_name, adapter_config.get("revision"), self.download_dir, files.offline)
        try:
            return base._pin(), files
        except Refusal as refusal:
            raise Refusal(f"Model {self.name!r} is a PEFT adapter whose base model cannot be read. {refusal}") from None

    def _pin(self) -> "ModelFiles":
        config = self.find("config.json")
        if config is None:
            raise Refusal(f"Model {self.name!r} has no config.json.", _NAME_HINT)
        if not self._is_on_hub:
            return structs.replace(self, name=str(config.parent.absolute()))
        files = structs.replace(self, revision=config.parent.name)
        # `weights` trusts the cache. Other programs can leave a weight file there without the index that goes with it.
        for name in WEIGHT_FILES.values():
            if files._cached(name):
                files.find(f"{name}.index.json")
        return files

    def _hub_is_down(self) -> bool:
        """Whether the hub cannot be reached.

        It is asked once, since the client would retry for half a minute over each file that the model does not have.
        """
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

        try:
            get_hf_file_metadata(hf_hub_url(self.name, "config.json", revision=self.revision))
        except errors.OfflineModeIsEnabled:
            return True
        except Exception as error:
            if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
                return False
            seen = quote(error).splitlines()[0]
            logging.getLogger("dist_engine").warning("Using only cached files, since the hub is down. %s", seen)
            return True
        return False

    def read_json(self, filename: str) -> dict[str, Any] | None:
        """The object in a JSON file, or None if the checkpoint has no such file."""
        path = self.find(filename)
        if path is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, OSError) as error:
            raise Refusal(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise Refusal(f"{path} does not hold a JSON object.")
        return content

    def read_config(self) -> dict[str, Any]:
        """config.json. ModelOpt can describe its quantization in a file of its own."""
        config = self.read_json("config.json") or {}
        if config.get("quantization_config"):
            return config
        modelopt = self.read_json("hf_quant_config.json")
        if modelopt:
            nested = modelopt.get("quantization")
            keys = nested if isinstance(nested, dict) else modelopt
            config["quantization_config"] = {"quant_method": "modelopt"} | keys
        return config

    def weights(self, load_format: str) -> list[Path]:
        """The weight files. Stray ones beside them are neither fetched nor opened."""
        return [] if load_format == "dummy" else self.indexed_weights(load_format).paths

    def indexed_weights(self, load_format: str) -> WeightFiles:
        """The weight files and their index. An unsharded file wins over an index that does not name it.

        Such an index is left from an earlier save.
        """
        wanted = [name for kind, name in WEIGHT_FILES.items() if load_format in ("auto", kind)]
        for files, name in itertools.product(self._cache_then_hub(), wanted):
            index = files._read_index(f"{name}.index.json")
            unsharded = None if name in index.values() else files.find(name)
            if unsharded:
                return WeightFiles([unsharded], {})
            if index:
                shard_names = sorted(set(index.values()))
                with ThreadPoolExecutor(8) as pool:
                    return WeightFiles(list(pool.map(self._shard, shard_names)), index)
        raise Refusal(
            f"Model {self.name!r} has no {' or '.join(wanted)}, whole or in shards.",
            "To run without weights, use --load-format dummy.",
        )

    def _cache_then_hub(self) -> list["ModelFiles"]:
        """Where to look for weights, in order.

        The cache is first, so that a restart needs no hub. What it lacks is worth asking for, even if the hub was down.
        """
        return [structs.replace(self, offline=True), structs.replace(self, offline=False)]

    def _read_index(self, filename: str) -> dict[str, str]:
        """Each tensor's file. Empty if there is no such index."""
        content = self.read_json(filename)
        if content is None:
            return {}
        index = content.get("weight_map")
        if not (index and isinstance(index, dict) and all(isinstance(file, str) for file in index.values())):
            raise Refusal(f"In {filename} of {self.name!r}, weight_map must map each tensor's name to its file.")
        return index

    def _shard(self, filename: str) -> Path:
        for files in self._cache_then_hub():
            path = files.find(filename)
            if path:
                return path
        raise Refusal(f"Model {self.name!r} lacks {filename}, which its weight index names.")
