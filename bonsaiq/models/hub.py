"""Models by name, through huggingface_hub with its cache, token and offline mode."""

import logging
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors

from bonsaiq.models import folder_model
from bonsaiq.models.fields import shown
from bonsaiq.protocol.errors import ModelError

log = logging.getLogger(__name__)

_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(\w[\w./-]*))?", re.ASCII)
# Without a QUANT, the first of these that the repository has.
_PREFERRED = ("PQ2_0", "PTQ1_0", "Q2_0", "Q1_0", "Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0", "BF16", "F16", "F32")
# Told by the file's name, to spare a download that would end in a refusal.
_UNSUPPORTED = re.compile(r"[-._](IQ[123]_\w+|Q[23]_K\w*|[MN][XV]FP4\w*|\d{5}-of-\d{5})\.gguf$", re.I)
_SIDE_FILE = re.compile(r"mmproj|imatrix|(^|/)mtp[-_.]", re.I)
_LISTING_TIMEOUT_S = 10


@dataclass(frozen=True)
class HubName:
    repo: str
    # A type such as Q8_0, or a file's whole name.
    quant: str | None

    @classmethod
    def parse(cls, spec: str) -> "HubName | None":
        match = _NAME.fullmatch(spec)
        return cls(match[1], match[2]) if match and not match[1].lower().endswith(".gguf") else None


class _DownloadFailed(ModelError):
    pass


def locate(name: HubName, update: bool) -> Path:
    """The model's file or folder in the cache. The Hub is asked only if it is not there, or for an `update`."""
    cached = _cached(name)
    if cached and (not update or constants.is_offline_mode()):
        return cached
    try:
        return _download(name)
    except _DownloadFailed as error:
        if cached is None:
            raise
        log.warning("%s: keeping the cached copy, since %s", name.repo, error)
        return cached


def _cached(name: HubName) -> Path | None:
    """The model's file or folder, if all of it is in the cache. Uses no network."""
    try:
        folder = Path(huggingface_hub.snapshot_download(name.repo, local_files_only=True, ignore_patterns="*"))
        files = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
        if not _is_folder_model(name, files):
            return folder / _choose_gguf(files, name.quant)
        needed = {"tokenizer.json", *folder_model.weight_files(folder)}
    except (errors.LocalEntryNotFoundError, errors.HFValidationError, ModelError):
        return None
    return folder if needed <= files else None


def _download(name: HubName) -> Path:
    """Bring the cache up to date with the files that the model needs, and no others."""
    if constants.is_offline_mode():
        raise ModelError("it is not in the Hugging Face cache, and HF_HUB_OFFLINE forbids downloading it")
    with _hub_errors():
        info = huggingface_hub.model_info(name.repo, timeout=_LISTING_TIMEOUT_S)
    files = {file.rfilename for file in info.siblings or ()}
    if not _is_folder_model(name, files):
        file = _choose_gguf(files, name.quant)
        if label := _UNSUPPORTED.search(file):
            found = "a model in several parts" if "-of-" in label[1] else f"the type {label[1]}"
            raise ModelError(f"{found} is not supported; choose a single file of a type such as Q8_0 or Q4_K_M")
        return _fetch(name, file)

    # The weights come last: an unsupported model is refused early, and a folder that has them is complete.
    folder = _fetch(name, folder_model.CONFIG).parent
    folder_model.read_config(folder)
    if "tokenizer.json" not in files:
        raise ModelError("the repository has no tokenizer.json")
    for file in folder_model.DESCRIPTION_FILES:
        if file in files and file != folder_model.CONFIG:
            _fetch(name, file)
    for file in [folder_model.WEIGHTS] if folder_model.WEIGHTS in files else folder_model.weight_files(folder):
        _fetch(name, file)
    return folder


def _is_folder_model(name: HubName, files: Collection[str]) -> bool:
    has_weights = folder_model.WEIGHTS in files or folder_model.WEIGHTS_INDEX in files
    return name.quant is None and folder_model.CONFIG in files and has_weights


def _choose_gguf(files: Collection[str], quant: str | None) -> str:
    models = sorted(file for file in files if file.lower().endswith(".gguf") and not _SIDE_FILE.search(file))
    if not models:
        hint = f"; leave out :{quant}" if quant and folder_model.CONFIG in files else ", and no safetensors one"
        raise ModelError(f"the repository has no GGUF model{hint}")
    if quant in models:
        return quant
    for label in [quant] if quant else _PREFERRED:
        # A name that ends with the label comes before one that only holds it, as X-Q8_0-MTP.gguf does.
        for ending in (r"\.gguf$", r"([-./]|_g\d+)"):
            matches = [file for file in models if re.search(rf"(^|[-._/]){re.escape(label)}{ending}", file, re.I)]
            if len(matches) == 1 or (matches and "-00001-of-" in matches[0]):
                return matches[0]
            if matches:
                raise ModelError(f"several files match {label}; put one after the colon: {_listed(matches)}")
    if quant is None and len(models) == 1:
        return models[0]
    raise ModelError(f"no file matches {quant or 'a supported type'}; the repository has {_listed(models)}")


def _listed(files: list[str]) -> str:
    return ", ".join(map(shown, files[:12])) + (f" and {len(files) - 12} more" if len(files) > 12 else "")


def _fetch(name: HubName, file: str) -> Path:
    """On a terminal, huggingface_hub draws the progress bar."""
    log.info("fetching %s from %s", shown(file), name.repo)
    with _hub_errors():
        return Path(huggingface_hub.hf_hub_download(name.repo, file))


@contextmanager
def _hub_errors() -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise ModelError("the repository is gated; accept its terms on its page, and set HF_TOKEN") from None
    except errors.RepositoryNotFoundError:
        raise ModelError("no such file, folder or repository; for a private repository, set HF_TOKEN") from None
    except Exception as error:  # The HTTP client, Xet and the file system each raise their own kinds.
        reason = " ".join(str(error).split())[:300] or type(error).__name__
        raise _DownloadFailed(f"the download failed: {reason}") from None
