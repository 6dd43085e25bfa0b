"""Lookup of a pretrained backbone in a directory, in the local cache, or on the Hugging Face hub."""

import logging
import re
import threading
from concurrent.futures import Future
from pathlib import Path
from urllib.parse import urlsplit

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import filter_repo_objects

from kbgate.errors import KbgateError

logger = logging.getLogger(__name__)

HUB_TIMEOUT_SECONDS = 6
# The presets' backbones, pinned so that an upstream change cannot alter training.
PINNED_COMMITS = {
    "google-bert/bert-base-chinese": "8f23c25b06e129b6c986331a13d8d025a92cf0ea",
    "google-bert/bert-base-multilingual-cased": "3f076fdb1ab68d5b2880cb87a0886f315b8146f8",
    "google-bert/bert-base-uncased": "86b5e0934494bd15c9632b12f734a8a67f723594",
    "sentence-transformers/all-mpnet-base-v2": "e8c3b32edf5434bc2275fc9bab85f82640a19130",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": "e8f8c211226b894fcb81acc59f3b34ba3efd5f42",
}
_TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "sentencepiece.bpe.model", "spiece.model")
_CONFIG_FILES = (*_TOKENIZER_FILES, "config.json", "tokenizer_config.json", "*_tokens*.json", "merges.txt")
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")
_OFFLINE_HINT = (
    "Set HF_ENDPOINT to a mirror of the hub; or pass --backbone a directory with the model; or copy it into the "
    "Hugging Face cache and set HF_HUB_OFFLINE=1; or use --preset fast, which downloads nothing."
)


def locate_backbone(name: str) -> Path:
    """Return the directory of ``name``, a path or ``REPOSITORY[@REVISION]``. Only what is not cached is downloaded."""
    directory = Path(name).expanduser()
    if directory.is_dir():
        if not _is_complete_model(directory):
            raise KbgateError(
                f"{directory} is not a Hugging Face model: it needs config.json, weights and a tokenizer. "
                "Pass --backbone the directory that save_pretrained wrote."
            )
        return directory
    repository, _, requested_revision = name.partition("@")
    revision = requested_revision or PINNED_COMMITS.get(repository, "main")
    try:
        if snapshot := _find_cached_snapshot(repository, revision):
            return snapshot
    except errors.HFValidationError:
        raise KbgateError(f"The backbone {name} is neither a directory nor a hub model name. Check the path.") from None
    if not constants.HF_HUB_OFFLINE:
        return _download_backbone(repository, revision)
    if not requested_revision and (snapshot := _find_cached_snapshot(repository, "main")):
        logger.warning("The cache lacks the pinned commit %s of %s, so %s is used.", revision, name, snapshot.name)
        return snapshot
    raise KbgateError(f"The backbone {name} is not fully cached, and HF_HUB_OFFLINE is set. {_OFFLINE_HINT}")


def get_backbone_commit(directory: Path) -> str | None:
    """Return the hub commit of the backbone in ``directory``, or None if that is not a snapshot in the cache."""
    is_snapshot = directory.parent.name == "snapshots" and re.fullmatch("[0-9a-f]{40}", directory.name)
    return directory.name if is_snapshot else None


def _find_cached_snapshot(repository: str, revision: str) -> Path | None:
    """Return the cached snapshot if it has every file that loading reads."""
    config_path = hub.try_to_load_from_cache(repository, "config.json", revision=revision)
    if not isinstance(config_path, str) or not _is_complete_model(directory := Path(config_path).parent):
        return None
    try:
        sizes = _get_listed_sizes(repository, directory.name)
    except errors.CachedRepoTreeNotFoundError:
        # Other clients cache no file list, but record a file that the repository lacks. Casing depends on this one.
        return directory if hub.try_to_load_from_cache(repository, "tokenizer_config.json", revision=revision) else None
    for weights in _WEIGHT_FILES:
        if any(directory.glob(weights)) and not _find_invalid_files(directory, sizes, weights):
            return directory
    return None


def _get_listed_sizes(repository: str, commit: str) -> dict[str, int]:
    return {file.path: file.size for file in hub.get_cached_repo_tree(repository, revision=commit)}


def _get_file_patterns(weights: str) -> list[str]:
    return [*_CONFIG_FILES, weights, f"{weights}.index.json"]


def _find_invalid_files(directory: Path, sizes: dict[str, int], weights: str) -> list[str]:
    """Return the files of ``sizes`` that loading reads and that are missing or truncated in ``directory``."""
    names = filter_repo_objects(sizes, allow_patterns=_get_file_patterns(weights))
    return [name for name in names if not (path := directory / name).is_file() or path.stat().st_size != sizes[name]]


def _download_backbone(name: str, revision: str) -> Path:
    host = urlsplit(constants.ENDPOINT).hostname
    try:
        _check_hub_access(name, revision)
        logger.info("Downloading %s from %s.", name, host)
        for weights in _WEIGHT_FILES:
            directory = Path(hub.snapshot_download(name, revision=revision, allow_patterns=_get_file_patterns(weights)))
            for file_name in _find_invalid_files(directory, _get_listed_sizes(name, directory.name), weights):
                hub.hf_hub_download(name, file_name, revision=directory.name, force_download=True)
            if _is_complete_model(directory):
                return directory
    except errors.RevisionNotFoundError as error:
        raise KbgateError(f"{host} has no revision {revision} of {name}. Pass --backbone {name}@main.") from error
    except (errors.RepositoryNotFoundError, errors.RemoteEntryNotFoundError) as error:
        raise KbgateError(
            f"{host} has no model {name} that you can access. Check the name, or set HF_TOKEN for a private one."
        ) from error
    except Exception as error:  # the client propagates errors of its HTTP library, which varies by version
        cause = str(error).strip().partition("\n")[0] or "timed out"
        raise KbgateError(f"Cannot download the backbone {name} from {host} ({cause}). {_OFFLINE_HINT}") from error
    raise KbgateError(f"{name} has no PyTorch weights with a tokenizer. Choose another --backbone.")


def _check_hub_access(name: str, revision: str) -> None:
    """Fail quickly on a blocked network: the client retries for minutes, and DNS has no timeout."""
    url, response = hub.hf_hub_url(name, "config.json", revision=revision), Future[object]()

    def request_metadata() -> None:
        try:
            response.set_result(hub.get_hf_file_metadata(url, timeout=HUB_TIMEOUT_SECONDS))
        except Exception as error:
            response.set_exception(error)

    threading.Thread(target=request_metadata, daemon=True).start()
    response.result(HUB_TIMEOUT_SECONDS)


def _is_complete_model(directory: Path) -> bool:
    return all(
        any(any(directory.glob(pattern)) for pattern in patterns)
        for patterns in (("config.json",), _WEIGHT_FILES, _TOKENIZER_FILES)
    )
