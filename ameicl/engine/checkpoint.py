"""A model's small files (configuration and tokenizer), which load without its weights."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from transformers import AutoConfig, AutoTokenizer
from transformers.utils import cached_file
from transformers.utils import logging as transformers_logging

from ameicl.engine.base import ModelInfo
from ameicl.errors import InputError, first_line

# For models that state no context window, such as recurrent ones.
_UNSTATED_CONTEXT = 1 << 17


@contextmanager
def loading(model: str) -> Iterator[None]:
    """Keep transformers quiet, and turn its failures into one line."""
    verbosity = transformers_logging.get_verbosity()
    bars = transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    if bars and has_local_weights(model):  # a download keeps its progress bar
        transformers_logging.disable_progress_bar()
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{model} needs code from its repository; pass --trust-remote-code to run that code"
            ) from error
        raise InputError(f"cannot load the model {model!r}: {first_line(error)}") from error
    finally:
        transformers_logging.set_verbosity(verbosity)
        if bars:
            transformers_logging.enable_progress_bar()


def has_local_weights(model: str) -> bool:
    files = ("model.safetensors", "pytorch_model.bin")
    names = [*files, *(f"{name}.index.json" for name in files)]
    try:
        if Path(model).is_dir():
            return any((Path(model) / name).exists() for name in names)
        return any(isinstance(try_to_load_from_cache(model, name), str) for name in names)
    except ValueError:  # not a hub name either, which loading will report
        return False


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

    @classmethod
    def open(cls, name: str, revision: str | None, trust_remote_code: bool) -> "Checkpoint":
        options = {"revision": revision, "trust_remote_code": trust_remote_code}
        with loading(name):
            config = AutoConfig.from_pretrained(name, **options)
            if getattr(config, "is_encoder_decoder", False):
                raise InputError(f"{name} is an encoder-decoder; ameicl needs a causal model")
            tokenizer = AutoTokenizer.from_pretrained(name, **options)
            if Path(name).is_dir():
                folder = Path(name).resolve()
                return cls(str(folder), _digest(folder), config, tokenizer, options)
            snapshot = Path(str(cached_file(name, "config.json", revision=revision))).parent
        return cls(name, snapshot.name, config, tokenizer, options)

    def info(self, dtype: str, context: int | None = None) -> ModelInfo:
        context = context or context_window(self.config)
        vocab = self.config.get_text_config().vocab_size
        return ModelInfo(self.name, self.revision, dtype, context, vocab)


def _digest(folder: Path) -> str:
    """Sizes and samples of a folder's model files: hashing all the weights would take minutes."""
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        if path.suffix in (".safetensors", ".bin", ".json", ".jinja"):
            size = path.stat().st_size
            digest.update(f"{path.name} {size}".encode())
            with path.open("rb") as file:
                for offset in range(0, size, max(size // 1024, 4096)):
                    file.seek(offset)
                    digest.update(file.read(4096))
    return digest.hexdigest()[:40]
