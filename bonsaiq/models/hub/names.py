"""Which of a repository's files a name means. That depends on the list of its files, and on nothing else."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from bonsaiq.models.encoders.modules import module_files
from bonsaiq.models.fields import shown
from bonsaiq.models.gguf.parts import part_names, whole_name
from bonsaiq.models.safetensors.folder import CONFIG, DESCRIPTION_FILES, WEIGHTS, WEIGHTS_INDEX, weight_files
from bonsaiq.models.tensors import unsupported_type
from bonsaiq.protocol.errors import ModelError

COMMIT = re.compile("[0-9a-f]{40}")
_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\w[\w.+-]*(?:/\w[\w.+-]*)*))?(?::(\w[\w./-]*))?", re.ASCII)
# Without a QUANT, the first of these that the repository has.
_PREFERRED = (
    *("PQ2_0", "PTQ1_0", "Q2_0", "Q1_0", "Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0"),
    *("MXFP4", "BF16", "F16", "F32"),
)
# Told by the file's name, to spare a download that would end in a refusal.
_UNSUPPORTED = re.compile(r"[-._](IQ[123]_\w+|NVFP4\w*)\.gguf$", re.I)
_NO_MODEL = re.compile("mmproj|imatrix", re.I)
_MTP_HEAD = re.compile("(^|/)mtp[-_.]", re.I)


@dataclass(frozen=True)
class HubName:
    repo: str
    # A commit, a branch or a tag.
    revision: str
    # A type such as Q8_0, or a file's whole name.
    quant: str | None
    # An MTP head is wanted, not a model.
    mtp: bool

    @classmethod
    def parse(cls, spec: str, *, mtp: bool) -> "HubName | None":
        if not (match := _NAME.fullmatch(spec)) or match[1].lower().endswith(".gguf"):
            return None
        revision = match[2] or "main"
        return cls(match[1], revision.lower() if COMMIT.fullmatch(revision.lower()) else revision, match[3], mtp)

    @property
    def for_clients(self) -> str:
        """Pinning a model, or moving its pin, does not rename it."""
        return f"{self.repo}:{self.quant}" if self.quant else self.repo

    def is_checkpoint(self, files: Collection[str]) -> bool:
        return self.quant is None and not self.mtp and CONFIG in files and (WEIGHTS in files or WEIGHTS_INDEX in files)

    def path(self, files: Collection[str], snapshot: Path) -> Path:
        return snapshot if self.is_checkpoint(files) else snapshot / self._gguf_parts(files)[0]

    def needs(self, files: Collection[str], snapshot: Path) -> Iterator[str]:
        """Each must be in `snapshot` before the next is asked for, since a checkpoint's index names its shards."""
        if not self.is_checkpoint(files):
            yield from self._gguf_parts(files)
            return
        if "tokenizer.json" not in files:
            raise ModelError("the repository has no tokenizer.json")
        yield from (file for file in DESCRIPTION_FILES if file in files)
        yield from module_files(files, snapshot)
        yield from [WEIGHTS] if WEIGHTS in files else weight_files(snapshot)

    def _gguf_parts(self, files: Collection[str]) -> list[str]:
        ggufs = {file for file in files if file.lower().endswith(".gguf") and not _NO_MODEL.search(file)}
        heads = {file for file in ggufs if _MTP_HEAD.search(file)}
        # A repository without side files may still have a head, grafted onto a whole model.
        models = heads if self.mtp and heads else ggufs - heads
        if not models and self.quant not in ggufs:
            hint = f"; leave out :{self.quant}" if self.quant and CONFIG in files and not self.mtp else ""
            raise ModelError(f"the repository has no GGUF model{hint or ', and no checkpoint that we can use'}")
        parts = part_names(self.quant if self.quant and self.quant in ggufs else _choose(models, self.quant))
        if label := _UNSUPPORTED.search(whole_name(parts[0])):
            raise ModelError(unsupported_type(label[1]))
        if absent := set(parts) - ggufs:
            raise ModelError(f"the repository lacks the part {shown(min(absent))}")
        return parts


def _choose(files: set[str], quant: str | None) -> str:
    """Of one model that is there both whole and split, the complete form with the fewest parts."""
    matches = _matches({part_names(file)[0] for file in files}, quant)
    ranked = sorted((not files.issuperset(parts), len(parts), parts[0]) for parts in map(part_names, matches))
    several_models = len({PurePosixPath(whole_name(file)).name for file in matches}) > 1
    if several_models or (len(ranked) > 1 and ranked[0][:2] == ranked[1][:2]):
        raise ModelError(f"several files match {quant or 'the name'}; put one after the colon: {_listed(matches)}")
    return ranked[0][2]


def _matches(models: set[str], quant: str | None) -> set[str]:
    patterns = [f"^{re.escape(quant)}$"] if quant else []
    # A name that ends with the label comes before one that only holds it, as X-Q8_0-MTP.gguf does.
    for label in [quant] if quant else _PREFERRED:
        if not quant:  # An MTP head makes the same replies come sooner.
            patterns.append(rf"(?i)(^|[-._/]){label}-mtp\.gguf$")
        patterns += [rf"(?i)(^|[-._/]){re.escape(label)}{ending}" for ending in (r"\.gguf$", r"([-./]|_g\d+)")]
    for pattern in patterns:
        if matches := {file for file in models if re.search(pattern, whole_name(file))}:
            return matches
    if quant is None and len({PurePosixPath(whole_name(file)).name for file in models}) == 1:
        return models
    raise ModelError(f"no file matches {quant or 'a supported type'}; the repository has {_listed(models)}")


def _listed(files: set[str]) -> str:
    return ", ".join(map(shown, sorted(files)[:12])) + (f" and {len(files) - 12} more" if len(files) > 12 else "")
