"""Models by name, through huggingface_hub with its cache, token and offline mode."""

import logging
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors

from bonsaiq.models.fields import shown
from bonsaiq.models.gguf.mtp import has_head
from bonsaiq.models.gguf.parts import part_names, whole_name
from bonsaiq.models.safetensors import folder as folder_model
from bonsaiq.protocol.errors import ModelError

log = logging.getLogger(__name__)

_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(\w[\w./-]*))?", re.ASCII)
# Without a QUANT, the first of these that the repository has.
_PREFERRED = ("PQ2_0", "PTQ1_0", "Q2_0", "Q1_0", "Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0", "BF16", "F16", "F32")
# Told by the file's name, to spare a download that would end in a refusal.
_UNSUPPORTED = re.compile(r"[-._](IQ[123]_\w+|Q[23]_K\w*|[MN][XV]FP4\w*)\.gguf$", re.I)
_NO_MODEL = re.compile("mmproj|imatrix", re.I)
_MTP_HEAD = re.compile("(^|/)mtp[-_.]", re.I)
_LISTING_TIMEOUT_S = 10


@dataclass(frozen=True)
class HubName:
    repo: str
    # A type such as Q8_0, or a file's whole name.
    quant: str | None
    # An MTP head is wanted, not a model.
    mtp: bool

    @classmethod
    def parse(cls, spec: str, *, mtp: bool) -> "HubName | None":
        match = _NAME.fullmatch(spec)
        return cls(match[1], match[2], mtp) if match and not match[1].lower().endswith(".gguf") else None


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
        if _is_folder_model(name, files):
            path, needed = folder, ["tokenizer.json", *folder_model.weight_files(folder)]
        else:
            needed = _choose_gguf(name, files)
            path = folder / needed[0]
            # A whole model stands in for a head only if it has one. Otherwise the Hub may still have a side file.
            if name.mtp and not _MTP_HEAD.search(needed[0]) and not has_head(path):
                return None
    except (errors.LocalEntryNotFoundError, errors.HFValidationError, ModelError):
        return None
    return path if files.issuperset(needed) else None


def _download(name: HubName) -> Path:
    """Bring the cache up to date with the files that the model needs, and no others."""
    if constants.is_offline_mode():
        raise ModelError("it is not in the Hugging Face cache, and HF_HUB_OFFLINE forbids downloading it")
    with _hub_errors():
        info = huggingface_hub.model_info(name.repo, timeout=_LISTING_TIMEOUT_S)
    files = {file.rfilename for file in info.siblings or ()}
    if not _is_folder_model(name, files):
        parts = _choose_gguf(name, files)
        if label := _UNSUPPORTED.search(whole_name(parts[0])):
            raise ModelError(f"the type {label[1]} is not supported; choose another, such as Q8_0 or Q4_K_M")
        if absent := set(parts) - files:
            raise ModelError(f"the repository lacks the part {shown(min(absent))}")
        paths = [_fetch(name, part) for part in parts]
        return paths[0]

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
    return name.quant is None and not name.mtp and folder_model.CONFIG in files and has_weights


def _choose_gguf(name: HubName, files: Collection[str]) -> list[str]:
    """The parts of the one model that `name` means."""
    ggufs = [file for file in files if file.lower().endswith(".gguf") and not _NO_MODEL.search(file)]
    heads = {file for file in ggufs if _MTP_HEAD.search(file)}
    if name.quant in ggufs:
        return part_names(name.quant)
    # A repository without side files may still have a head, grafted onto a whole model.
    models = {whole_name(file): file for file in (heads if name.mtp and heads else set(ggufs) - heads)}
    if not models:
        hint = f"; leave out :{name.quant}" if name.quant and folder_model.CONFIG in files and not name.mtp else ""
        raise ModelError(f"the repository has no GGUF model{hint or ', and no checkpoint that we can use'}")
    return part_names(models[_match(sorted(models), name.quant)])


def _match(models: list[str], quant: str | None) -> str:
    if quant in models:
        return quant
    for label in [quant] if quant else _PREFERRED:
        # A name that ends with the label comes before one that only holds it, as X-Q8_0-MTP.gguf does.
        for ending in (r"\.gguf$", r"([-./]|_g\d+)"):
            matches = [file for file in models if re.search(rf"(^|[-._/]){re.escape(label)}{ending}", file, re.I)]
            if len(matches) == 1:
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
