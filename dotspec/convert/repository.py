"""One repository on the Hugging Face hub: which files it has, and local copies of them.

The hub is asked first, so that a new revision is noticed. When it cannot answer, the repository is taken to hold just
the files that are already in the hub's cache, and whatever was fetched before keeps working.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, hf_hub_download

from dotspec.errors import ModelError

REPOSITORY_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_TIMEOUT_SECONDS = 10


class Repository:
    def __init__(self, name: str) -> None:
        self.name = name
        self.revision: str | None = None  # the newest commit, if the hub answered
        self.failure: str | None = None  # or why it did not
        self._snapshots = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
        try:
            info = HfApi().model_info(name, timeout=_TIMEOUT_SECONDS)
        except Exception as error:  # which HTTP library raises it depends on huggingface_hub's version
            self.failure = _explain(error)
            files = {
                path.relative_to(snapshot).as_posix()
                for snapshot in self._snapshots.glob("*")
                for path in snapshot.rglob("*")
                if path.is_file()
            }
        else:
            self.revision = info.sha
            files = {sibling.rfilename for sibling in info.siblings or ()}
        self.files = sorted(files)

    def download(self, names: Sequence[str]) -> Path:
        """The folder in the hub's cache that holds these files. Progress goes to stderr."""
        for snapshot in newest_first(self._snapshots, self.revision or "*"):
            if all((snapshot / name).is_file() for name in names):
                return snapshot
        if missing := [name for name in names if name not in self.files]:
            raise self.lacks(", ".join(missing[:10]))
        if self.failure:
            raise self.lacks("complete copy")
        for name in names:
            try:
                path = Path(hf_hub_download(self.name, name))
            except Exception as error:
                raise ModelError(f"Cannot download {name} from hf:{self.name}. {_explain(error)}") from error
        return path.parents[name.count("/")]

    def lacks(self, what: str, advice: str = "") -> ModelError:
        if self.failure:
            return ModelError(f"The local cache of hf:{self.name} has no {what}. {self.failure} {advice}".strip())
        return ModelError(f"hf:{self.name} has no {what}. {advice}".strip())


def newest_first(folder: Path, pattern: str) -> list[Path]:
    return sorted(folder.glob(pattern), key=lambda path: path.stat().st_mtime, reverse=True)


def _explain(error: Exception) -> str:
    if isinstance(error, errors.GatedRepoError):
        return "The repository is gated: accept its terms on the hub, then run `hf auth login`."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return "The hub has no such repository: check the spelling, or run `hf auth login` if it is private."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set: unset it to download."
    cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return f"The request to the hub failed ({cause}): check the connection and the free disk space, then try again."
