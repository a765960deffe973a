"""A model's small files (configuration and tokenizer), which load without its weights."""

import json
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import constants, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError
from huggingface_hub.file_download import repo_folder_name
from transformers import AutoConfig, AutoTokenizer
from transformers.utils import cached_file, find_adapter_config_file
from transformers.utils import logging as transformers_logging

from ameicl.engine.base import ModelInfo
from ameicl.engine.digest import combined, folder_digest, sampled_digest
from ameicl.engine.hardware import is_out_of_memory
from ameicl.errors import AmeiclError, EngineError, InputError

# For models that state no context window, such as recurrent ones.
_UNSTATED_CONTEXT = 1 << 17
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_CONFIG = "adapter_config.json"


@contextmanager
def loading(model: str, revision: str | None = None) -> Iterator[None]:
    """Keep transformers quiet, and turn its failures into one line."""
    verbosity = transformers_logging.get_verbosity()
    bars = transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    if bars and has_local_weights(model, revision):  # a download keeps its progress bar
        transformers_logging.disable_progress_bar()
    try:
        yield
    except AmeiclError:
        raise
    except Exception as error:  # each architecture and quantiser fails in its own way
        raise _explained(model, error) from error
    finally:
        transformers_logging.set_verbosity(verbosity)
        if bars:
            transformers_logging.enable_progress_bar()


def _explained(model: str, error: Exception) -> AmeiclError:
    if is_out_of_memory(error):
        return EngineError(f"{model} does not fit in the free memory; see --dtype and --gpus")
    if isinstance(error.__cause__ or error, GatedRepoError):
        return InputError(
            f"{model} is gated: ask for access at https://huggingface.co/{model}, then run "
            "`hf auth login` or set HF_TOKEN"
        )
    if "trust_remote_code" in str(error):
        return InputError(
            f"{model} needs code from its repository; pass --trust-remote-code to run that code"
        )
    # The advice, such as which package to install, often follows the first line.
    cause = textwrap.shorten(str(error), 500) or type(error).__name__
    return InputError(f"cannot load the model {model!r}: {cause}")


def has_local_weights(model: str, revision: str | None = None) -> bool:
    """Whether the weights need no download. `revision` is a branch, a tag or a commit."""
    try:
        folders = _local_folders(model, revision)
        adapters = [_adapter_base(f / ADAPTER_CONFIG) for f in folders if _is_adapter(f)]
    except (OSError, ValueError):  # not a hub name, or a broken file, which loading will report
        return False
    folders += [folder for base in adapters for folder in _local_folders(*base)]
    return any(map(_holds_weights, folders))


def _local_folders(model: str, revision: str | None) -> list[Path]:
    if Path(model).is_dir():
        return [Path(model)]
    for name in ("config.json", ADAPTER_CONFIG):
        if isinstance(found := try_to_load_from_cache(model, name, revision=revision), str):
            return [Path(found).parent]
    # A download by commit leaves no record of which commit `main` is.
    cache = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=model, repo_type="model"))
    return [] if revision else list(cache.glob("snapshots/*"))


def _holds_weights(folder: Path) -> bool:
    return any((folder / name).exists() for name in _WEIGHTS)


def _is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).exists() and not _holds_weights(folder)


def _adapter_base(config: Path) -> tuple[str, str | None]:
    """The name and revision of the model that an adapter was trained on."""
    settings = json.loads(config.read_bytes())
    if not (name := settings.get("base_model_name_or_path")):
        raise InputError(f"{config} names no model; set its base_model_name_or_path")
    return name, settings.get("revision")


def same_weights(info: ModelInfo, stored_revision: str) -> bool:
    """Whether a loaded model is the one whose revision a run folder holds."""
    if info.revision == stored_revision:
        return True
    folder = Path(info.model)
    return (
        folder.is_dir()
        and sampled_digest(folder) == stored_revision
        and folder_digest(folder) == info.revision
    )


def context_window(config: Any) -> int:
    names = ("max_position_embeddings", "max_seq_len", "seq_length")
    stated = (getattr(config.get_text_config(), name, None) for name in names)
    return int(next((size for size in stated if size and size > 0), _UNSTATED_CONTEXT))


@dataclass(frozen=True)
class Checkpoint:
    name: str
    revision: str  # the hub's commit, or a digest of a folder's files
    config: Any
    tokenizer: Any
    options: dict[str, Any]  # for `from_pretrained`
    base: "Checkpoint | None" = None  # the model beneath, if this is a LoRA adapter

    @classmethod
    def open(cls, name: str, revision: str | None, trust_remote_code: bool) -> "Checkpoint":
        options: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
        with loading(name, revision):
            file = _defining_file(name, revision)
            own_revision = file.parent.name
            if Path(name).is_dir():
                name, own_revision = str(file.parent), folder_digest(file.parent)
            if file.name == ADAPTER_CONFIG:
                base = cls.open(*_adapter_base(file), trust_remote_code)
                has_tokenizer = _has_file(name, "tokenizer_config.json", revision)
                tokenizer = (
                    _tokenizer(name, base.config, options) if has_tokenizer else base.tokenizer
                )
                both = combined(own_revision, base.revision)
                return cls(name, both, base.config, tokenizer, options, base)
            config = AutoConfig.from_pretrained(name, **options)
            if getattr(config, "is_encoder_decoder", False):
                raise InputError(f"{name} is an encoder-decoder; ameicl needs a causal model")
            return cls(name, own_revision, config, _tokenizer(name, config, options), options)

    def info(self, dtype: str, context: int | None = None) -> ModelInfo:
        context = context or context_window(self.config)
        vocab = self.config.get_text_config().vocab_size
        return ModelInfo(self.name, self.revision, dtype, context, vocab)


def _defining_file(name: str, revision: str | None) -> Path:
    """The configuration of a model or of an adapter, in its folder or in the hub's cache."""
    if (folder := Path(name)).is_dir():
        return folder.resolve() / (ADAPTER_CONFIG if _is_adapter(folder) else "config.json")
    try:
        return Path(str(cached_file(name, "config.json", revision=revision)))
    except OSError:
        with suppress(OSError):
            if adapter := find_adapter_config_file(name, revision=revision):
                return Path(adapter)
        raise


def _has_file(model: str, name: str, revision: str | None) -> bool:
    found = cached_file(model, name, revision=revision, _raise_exceptions_for_missing_entries=False)
    return found is not None


def _tokenizer(name: str, config: Any, options: dict[str, Any]) -> Any:
    # Where vLLM has brought `mistral_common`, Mistral's would load as a class of that library.
    return AutoTokenizer.from_pretrained(name, config=config, mistral_format=False, **options)
