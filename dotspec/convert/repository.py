"""One repository on the Hugging Face hub: which files it has, and local copies of them.

The hub is asked first, so that a new revision is noticed, and every file then comes from the commit that it listed.
When it cannot answer, the repository is taken to hold just the files that are already in the hub's cache, and whatever
was fetched before keeps working.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

import huggingface_hub  # its parts load on first use, so looking at what is stored stays quick
from huggingface_hub import constants

from dotspec.convert.download import download
from dotspec.errors import ModelError
from dotspec.locks import exclusive

REPOSITORY_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w.+-]*(/\w[\w.+-]*)*)?", re.ASCII)
PARTIAL = ".dotspec-part"  # the suffix of a file that is not yet whole
_TIMEOUT_SECONDS = 10
_LEAVES_FOLDER = re.compile(r"(^|/)\.\.(/|$)|^/|[\\:]")
_ADVICE_BY_ERROR = {  # by the name of huggingface_hub's class
    "GatedRepoError": "The repository is gated: accept its terms on the hub, then run `hf auth login`.",
    "RepositoryNotFoundError": "The hub has no such repository: check the spelling, or run `hf auth login` if private.",
    "HFValidationError": "The hub has no such repository: check the spelling.",
    "RevisionNotFoundError": "The repository has no such revision: give a branch, a tag or a commit after the @.",
    "RemoteEntryNotFoundError": "The repository has no such file.",
    "DisabledRepoError": "The repository has been disabled on the hub: look for another copy of the model.",
    "OfflineModeIsEnabled": "HF_HUB_OFFLINE is set: unset it to download.",
}
_ADVICE_BY_STATUS = {
    401: "The hub refused the token: run `hf auth login`, or correct HF_TOKEN.",
    403: "The hub refused access: check that the token may read this repository.",
    429: "The hub's rate limit was reached: wait a few minutes, or run `hf auth login`, which raises the limit.",
}


class DownloadError(ModelError):
    """What has arrived is kept, and the next try goes on from there."""


def store_folder() -> Path:
    return Path(constants.HF_ASSETS_CACHE, "dotspec")


class Repository:
    def __init__(self, name: str, *, offline: bool = False) -> None:
        self.name = name  # OWNER/REPO, and perhaps @REVISION
        self.id, _, self._pinned = name.partition("@")
        self.cache = Path(constants.HF_HUB_CACHE, f"models--{self.id.replace('/', '--')}")  # shared with other programs
        self.store = store_folder() / self.id.replace("/", "--")  # dotspec's own: conversions, in a folder a commit
        self.commit: str | None = None  # the revision's, if the hub answered
        self.failure: str | None = None  # or why it did not
        self.files = [] if offline else self._ask_hub()
        if not self.commit:
            self.failure = self.failure or f"`dotspec pull hf:{name}` downloads it."
            snapshots = self.copies(self.cache / "snapshots")
            cached = {path.relative_to(each) for each in snapshots for path in each.rglob("*") if path.is_file()}
            self.files = sorted(path.as_posix() for path in cached)

    def _ask_hub(self) -> list[str]:
        try:
            info = huggingface_hub.HfApi().model_info(self.id, revision=self._pinned or None, timeout=_TIMEOUT_SECONDS)
        except Exception as error:  # which HTTP library raises it depends on huggingface_hub's version
            self.failure = _explain(error)
            return []
        self.commit = _plain(info.sha)
        return sorted(file.rfilename for file in info.siblings or () if not _LEAVES_FOLDER.search(file.rfilename))

    def copies(self, folder: Path) -> list[Path]:
        """Of the subfolders named for commits, those that may stand for this revision, the best first."""
        if self.commit:
            return [folder / self.commit]
        references = [self._reference(self.store), self._reference(self.cache)]
        known = [path.read_text().strip() for path in references if path.is_file()] + [self._pinned]
        found = [path for path in folder.glob("*") if path.name in known or not self._pinned]
        newest_first = sorted(found, key=lambda path: -path.stat().st_mtime)
        return sorted(newest_first, key=lambda path: [*known, path.name].index(path.name))

    def cached(self, names: Sequence[str]) -> Path | None:
        """The folder in the hub's cache that already holds all these files."""
        snapshots = self.copies(self.cache / "snapshots")
        return next((each for each in snapshots if all((each / name).is_file() for name in names)), None)

    def download(self, names: Sequence[str]) -> Path:
        """The folder in the hub's cache that holds these files, which are added to it as the hub's client would."""
        if not (snapshot := self.cached(names)):
            self._require(names)
            snapshot = self.cache / "snapshots" / str(self.commit)
            for name in names:
                with self._explaining(name):
                    self._add_to_cache(name, snapshot / name)
        self.record_commit(self.cache)
        return snapshot

    def _add_to_cache(self, name: str, link: Path) -> None:
        """Contents lie in blobs/ under their hash, and a snapshot links to them."""
        expected = self._metadata(name)
        if (expected.size or 0) > constants.MAX_HTTP_DOWNLOAD_SIZE:  # served only by Xet, which the client speaks
            huggingface_hub.hf_hub_download(self.id, name, revision=self.commit)
            return
        blob = self.cache / "blobs" / _plain(expected.etag)
        partial = blob.with_name(f"{blob.name}.{PurePosixPath(name).name}{PARTIAL}")
        link.parent.mkdir(parents=True, exist_ok=True)
        with exclusive(partial, wait=True):
            if link.is_file():
                return
            if not blob.is_file():
                download(self._url(name), expected, partial, blob, name)
            link.unlink(missing_ok=True)  # its blob may have been deleted
            try:
                link.symlink_to(os.path.relpath(blob, link.parent))
            except OSError:  # Windows allows few users to make links
                blob.replace(link)

    def download_to(self, folder: Path, names: Sequence[str]) -> None:
        """Put these files into a folder whose lock the caller holds. The hub's cache is read, and not added to."""
        self._require(names)
        for name in names:
            path = folder / name
            if path.is_file():
                continue
            with self._explaining(name):
                path.parent.mkdir(parents=True, exist_ok=True)
                expected = self._metadata(name)
                snapshot = self.cached([name])
                existing = snapshot / name if snapshot else self.cache / "blobs" / _plain(expected.etag)
                if existing.is_file():
                    with contextlib.suppress(OSError):
                        path.symlink_to(existing.resolve())
                if not path.is_file():
                    download(self._url(name), expected, path.with_name(path.name + PARTIAL), path, name)

    def unchanged_since(self, commit: str, names: Sequence[str]) -> bool:
        """Whether an earlier commit has the same contents under all these names."""
        try:
            return all(self._metadata(name, commit).etag == self._metadata(name).etag for name in names)
        except Exception:  # the file or the commit is not there, or the hub does not answer
            return False

    def record_commit(self, folder: Path) -> None:
        """Note the revision's commit in `cache` or `store`, for use offline."""
        if self.commit and self.commit != self._pinned:
            with contextlib.suppress(OSError):  # a shared cache may be read-only
                self._reference(folder).parent.mkdir(parents=True, exist_ok=True)
                self._reference(folder).write_text(self.commit)

    def _reference(self, folder: Path) -> Path:
        return folder / "refs" / (self._pinned or "main")

    def _url(self, name: str, commit: str | None = None) -> str:
        return huggingface_hub.hf_hub_url(self.id, name, revision=commit or self.commit)

    def _metadata(self, name: str, commit: str | None = None) -> huggingface_hub.HfFileMetadata:
        return huggingface_hub.get_hf_file_metadata(self._url(name, commit), timeout=constants.HF_HUB_ETAG_TIMEOUT)

    def _require(self, names: Sequence[str]) -> None:
        if missing := [name for name in names if name not in self.files]:
            raise self.lacks(", ".join(missing[:10]))
        if self.failure:
            raise self.lacks("complete copy")

    @contextlib.contextmanager
    def _explaining(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise DownloadError(f"Cannot download {name} from hf:{self.name}. {_explain(error)}") from error

    def lacks(self, what: str, advice: str = "") -> ModelError:
        if self.failure:
            return ModelError(f"The local cache of hf:{self.name} has no {what}. {self.failure} {advice}".strip())
        return ModelError(f"hf:{self.name} has no {what}. {advice}".strip())


def _plain(word: str | None) -> str:
    """A commit or a hash from the hub, checked because it becomes a file's name."""
    if not word or not re.fullmatch(r"[\w-]+", word):
        raise ModelError(f"The hub gave {word!r} in place of a hash. Check HF_ENDPOINT, and any proxy.")
    return word


def _explain(error: BaseException) -> str:
    if isinstance(error, ModelError):
        return str(error)
    if advice := _ADVICE_BY_ERROR.get(type(error).__name__):
        return advice
    if (response := getattr(error, "response", None)) is not None:
        status = response.status_code
        return _ADVICE_BY_STATUS.get(status, f"The hub answered with HTTP {status}: try again later.")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS):
        return f"{error.strerror}: make room in {constants.HF_HOME}, or set HF_HOME to another folder."
    cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return f"The request to the hub failed ({cause}): check the connection, then try again."
