"""Finds a model in the cache, or fetches it through huggingface_hub, with its token and offline mode."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors

from bonsaiq.models.fields import shown
from bonsaiq.models.files import ModelFile, reading
from bonsaiq.models.gguf.model import load_gguf
from bonsaiq.models.hub import partial_files
from bonsaiq.models.hub.cache import CachedRepo
from bonsaiq.models.hub.names import COMMIT, HubName
from bonsaiq.models.hub.remote_file import RemoteFile
from bonsaiq.models.safetensors.folder import CONFIG, read_config
from bonsaiq.protocol.errors import ModelError

log = logging.getLogger(__name__)

_LISTING_TIMEOUT_S = 10


class _HubFailure(ModelError):
    """The Hub did not answer, as opposed to refusing."""


@contextmanager
def located(name: HubName, update: bool) -> Iterator[Path]:
    """The model's file or folder in the cache. It is fetched if it is not there, or for an `update`.

    Every file comes from one commit. The name means that commit only once the block has ended without an error, so
    check the model inside it.
    """
    repo = CachedRepo(name.repo)
    partial_files.delete_abandoned(repo.folder)
    cached = _cached(name, repo)
    latest = _list_update(name) if cached and update else None
    if cached and not latest:
        yield cached
        return

    commit, files = latest or _list_files(name.repo, name.revision)
    repo.note_files(commit, files)
    path, last = None, None
    try:
        last = _fetch(name, repo, commit, files)
        yield (path := name.path(files, repo.snapshot(commit)))
    except ModelError as error:
        if not cached or path == cached:
            raise
        if last:  # Or this unusable version would be found once another model's update had moved the revision.
            last.unlink(missing_ok=True)
        raise ModelError(f"{error} (the update is dropped, and the cached copy stays in use)") from None
    with reading(str(repo.folder)):
        repo.switch(name.revision, commit)


def beside(name: HubName, model: Path, choose: Callable[[set[str]], str | None]) -> Path | None:
    """One more file of the commit in which `model` was found, if `choose` names one. It is fetched if need be.

    A cached model never needs the network, so without that it goes without the file.
    """
    repo = CachedRepo(name.repo)
    commit = model.relative_to(repo.snapshot("")).parts[0]
    if (file := choose(repo.listed_files(commit) or repo.present_files(commit))) is None:
        return None
    path = repo.snapshot(commit) / file
    try:
        if not path.exists():
            with partial_files.deleted_if_killed(repo.folder):
                _download(name, file, commit)
    except _HubFailure as error:
        log.warning("%s: going on without %s, which images need, since %s", name.repo, shown(file), error)
        return None
    return path


def _cached(name: HubName, repo: CachedRepo) -> Path | None:
    for commit in repo.commits(name.revision):
        snapshot, present = repo.snapshot(commit), repo.present_files(commit)
        with suppress(ModelError):
            files = repo.listed_files(commit) or _files_of_unlisted(name, repo, commit, present)
            if all(file in present for file in name.needs(files, snapshot)):
                return name.path(files, snapshot)
    return None


def _files_of_unlisted(name: HubName, repo: CachedRepo, commit: str, present: set[str]) -> set[str]:
    """The Hub may have a GGUF file that fits the name better than the one that is here. If it answers, it decides."""
    if name.path(present, repo.snapshot(commit)).is_file() and name.quant not in present:
        with suppress(ModelError):
            _, files = _list_files(name.repo, commit)
            repo.note_files(commit, files)
            return files
    return present


def _list_update(name: HubName) -> tuple[str, set[str]] | None:
    if constants.is_offline_mode() or COMMIT.fullmatch(name.revision):
        return None
    try:
        return _list_files(name.repo, name.revision)
    except _HubFailure as error:
        log.warning("%s: keeping the cached copy, since %s", name.repo, error)
        return None


def _list_files(repo: str, revision: str) -> tuple[str, set[str]]:
    """The commit that `revision` means on the Hub, and its files."""
    if constants.is_offline_mode():
        raise ModelError("it is not in the Hugging Face cache, and HF_HUB_OFFLINE forbids downloading it")
    with _hub_errors():
        info = huggingface_hub.model_info(repo, revision=revision, timeout=_LISTING_TIMEOUT_S)
    commit = str(info.sha)
    if not COMMIT.fullmatch(commit) or (COMMIT.fullmatch(revision) and commit != revision):
        raise ModelError(f"the Hub answered with the commit {shown(commit)} when asked for {revision}")
    return commit, {file.rfilename for file in info.siblings or ()}


def _fetch(name: HubName, repo: CachedRepo, commit: str, files: set[str]) -> Path | None:
    """Returns the last file that was not there before. On a terminal, huggingface_hub draws the progress bar."""
    snapshot, last = repo.snapshot(commit), None
    if not name.is_checkpoint(files) and not name.mtp:
        _check_headers(name, commit, files, snapshot)
    with partial_files.deleted_if_killed(repo.folder):
        for file in name.needs(files, snapshot):
            if not (snapshot / file).exists():
                last = _download(name, file, commit)
            if file == CONFIG:
                read_config(snapshot)  # An unsupported model is refused before its weights are fetched.
    return last


def _check_headers(name: HubName, commit: str, files: set[str], snapshot: Path) -> None:
    """A GGUF model that would be refused is refused before its weights are fetched."""

    def open_file(path: Path) -> ModelFile:
        url = huggingface_hub.hf_hub_url(name.repo, path.relative_to(snapshot).as_posix(), revision=commit)
        return ModelFile(path) if path.exists() else RemoteFile(path, url, _hub_errors)

    if not all((snapshot / file).exists() for file in name.needs(files, snapshot)):
        load_gguf(name.path(files, snapshot), name.for_clients, open_file)


def _download(name: HubName, file: str, commit: str) -> Path:
    log.info("fetching %s from %s", shown(file), name.repo)
    with _hub_errors():
        return Path(huggingface_hub.hf_hub_download(name.repo, file, revision=commit))


@contextmanager
def _hub_errors() -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise ModelError("the repository is gated; accept its terms on its page, and set HF_TOKEN") from None
    except errors.RepositoryNotFoundError:
        raise ModelError("no such file, folder or repository; for a private repository, set HF_TOKEN") from None
    except errors.RevisionNotFoundError:
        raise ModelError("the repository has no such commit, branch or tag") from None
    except Exception as error:  # The HTTP client, Xet and the file system each raise their own kinds.
        reason = " ".join(str(error).split())[:300] or type(error).__name__
        raise _HubFailure(f"the download failed: {reason}") from None
