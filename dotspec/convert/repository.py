"""One repository on the Hugging Face hub: which files it has, and local copies of them.

The hub is asked first, so that a new revision is noticed, and every file then comes from the commit that it listed.
When it cannot answer, the repository is taken to hold just the files that are already in the hub's cache, and whatever
was fetched before keeps working.
"""

import contextlib
import errno
import re
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, hf_hub_download

from dotspec.errors import ModelError

REPOSITORY_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w.+-]*(/\w[\w.+-]*)*)?", re.ASCII)
_TIMEOUT_SECONDS = 10
_ADVICE: dict[
    type | tuple[type, ...], str
] = {  # the first that fits; a gated repository's error is also one of a missing repository
    errors.GatedRepoError: "The repository is gated: accept its terms on the hub, then run `hf auth login`.",
    (errors.RepositoryNotFoundError, errors.HFValidationError): (
        "The hub has no such repository: check the spelling, or run `hf auth login` if it is private."
    ),
    errors.RevisionNotFoundError: "The repository has no such revision: give a branch, a tag or a commit after the @.",
    errors.RemoteEntryNotFoundError: "The repository has no such file.",
    errors.DisabledRepoError: "The repository has been disabled on the hub: look for another copy of the model.",
    errors.OfflineModeIsEnabled: "HF_HUB_OFFLINE is set: unset it to download.",
}
_ADVICE_BY_STATUS = {
    401: "The hub refused the token: run `hf auth login`, or correct HF_TOKEN.",
    403: "The hub refused access: check that the token may read this repository.",
    429: "The hub's rate limit was reached: wait a few minutes, or run `hf auth login`, which raises the limit.",
}


class Repository:
    def __init__(self, name: str) -> None:
        self.name = name  # OWNER/REPO, and perhaps @REVISION
        self.id, _, self._pinned = name.partition("@")
        self.commit: str | None = None  # the revision's, if the hub answered
        self.failure: str | None = None  # or why it did not
        cache = Path(constants.HF_HUB_CACHE, f"models--{self.id.replace('/', '--')}")
        self._snapshots, self._reference = cache / "snapshots", cache / "refs" / (self._pinned or "main")
        try:
            info = HfApi().model_info(self.id, revision=self._pinned or None, timeout=_TIMEOUT_SECONDS)
        except Exception as error:  # which HTTP library raises it depends on huggingface_hub's version
            self.failure = _explain(error)
            files = {
                path.relative_to(snapshot).as_posix()
                for snapshot in self.copies(self._snapshots)
                for path in snapshot.rglob("*")
                if path.is_file()
            }
        else:
            self.commit = info.sha
            files = {sibling.rfilename for sibling in info.siblings or ()}
        self.files = sorted(files)

    def copies(self, folder: Path) -> list[Path]:
        """Of the subfolders named for commits, those that may stand for this revision, the best first."""
        if self.commit:
            return [folder / self.commit]
        known = self._reference.read_text().strip() if self._reference.is_file() else self._pinned
        found = [path for path in folder.glob("*") if path.name == known or not self._pinned]
        return sorted(found, key=lambda path: (path.name == known, path.stat().st_mtime), reverse=True)

    def download(self, names: Sequence[str]) -> Path:
        """The folder in the hub's cache that holds these files. Progress goes to stderr."""
        for snapshot in self.copies(self._snapshots):
            if all((snapshot / name).is_file() for name in names):
                return self._noted(snapshot)
        if missing := [name for name in names if name not in self.files]:
            raise self.lacks(", ".join(missing[:10]))
        if self.failure:
            raise self.lacks("complete copy")
        for name in names:
            try:
                path = Path(hf_hub_download(self.id, name, revision=self.commit))
            except Exception as error:
                raise ModelError(f"Cannot download {name} from hf:{self.name}. {_explain(error)}") from error
        return self._noted(path.parents[name.count("/")])

    def _noted(self, snapshot: Path) -> Path:
        """Record the revision's commit for use offline, which huggingface_hub omits when given a commit."""
        if self.commit and self.commit != self._pinned:
            with contextlib.suppress(OSError):  # a shared cache may be read-only
                self._reference.parent.mkdir(parents=True, exist_ok=True)
                self._reference.write_text(self.commit)
        return snapshot

    def lacks(self, what: str, advice: str = "") -> ModelError:
        if self.failure:
            return ModelError(f"The local cache of hf:{self.name} has no {what}. {self.failure} {advice}".strip())
        return ModelError(f"hf:{self.name} has no {what}. {advice}".strip())


def _explain(error: BaseException) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:  # it only wraps the reason
        error = error.__cause__
    for kinds, advice in _ADVICE.items():
        if isinstance(error, kinds):
            return advice
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        return _ADVICE_BY_STATUS.get(status, f"The hub answered with HTTP {status}: try again later.")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS):
        return f"{error.strerror}: make room in {constants.HF_HUB_CACHE}, or set HF_HUB_CACHE to another folder."
    cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return f"The request to the hub failed ({cause}): check the connection, then try again."
