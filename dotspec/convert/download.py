"""Downloading one file from the hub, so that a broken download goes on where it stopped.

huggingface_hub deletes a partial file on any failure, so only its HTTP session is used here. A file gets its real name
only once it has the hash that the hub announced.
"""

from __future__ import annotations

import hashlib
import logging
import re
from pathlib import Path
from typing import Any

import huggingface_hub

from dotspec.errors import ModelError

ANNOUNCED_BYTES = 10**7  # a smaller file gets no line in the log


def download(url: str, expected: huggingface_hub.HfFileMetadata, partial: Path, path: Path, name: str) -> None:
    """Complete the file `partial`, check it, and rename it to `path`. The caller holds its lock."""
    resumed = partial.exists()
    partial.touch()
    _complete(url, partial, expected.size, name)
    if _matches(partial, expected):
        partial.replace(path)
        return
    partial.unlink()
    if not resumed:
        raise ModelError(f"{name} arrived damaged: it does not have the hash that the hub lists. Try again.")
    download(url, expected, partial, path, name)  # the earlier part may have been the damaged one


def _complete(url: str, partial: Path, size: int | None, name: str) -> None:
    """A connection that breaks is opened again, for as long as each one adds something."""
    from huggingface_hub.utils import is_tqdm_disabled, tqdm  # slow to import

    done = partial.stat().st_size
    if size and size >= ANNOUNCED_BYTES:
        resuming = f", going on from {done / size:.0%}" if done else ""
        logging.getLogger("dotspec").info(f"Downloading {name} ({size / 1e6:,.0f} MB){resuming}.")
    hidden = is_tqdm_disabled(logging.INFO)  # unless there is a terminal
    with tqdm(desc=name, total=size, initial=done, unit="B", unit_scale=True, disable=hidden) as bar:
        while size is None or done < size:
            try:
                return _request(url, partial, bar)
            except Exception:  # which HTTP library raises it depends on huggingface_hub's version
                if partial.stat().st_size <= done:
                    raise
            done = partial.stat().st_size


def _request(url: str, partial: Path, bar: Any) -> None:
    from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

    done = partial.stat().st_size
    headers = build_hf_headers(library_name="dotspec") | {"Accept-Encoding": "identity"}
    if done:
        headers["Range"] = f"bytes={done}-"
    timeout = huggingface_hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
    with get_session().stream("GET", url, headers=headers, timeout=timeout, follow_redirects=True) as response:
        hf_raise_for_status(response)
        is_rest = response.status_code == 206  # a server may ignore the range, and send it all
        with partial.open("ab" if is_rest else "wb") as file:
            bar.update(file.tell() - bar.n)
            for chunk in response.iter_bytes():
                bar.update(file.write(chunk))


def _matches(path: Path, expected: huggingface_hub.HfFileMetadata) -> bool:
    """The ETag of a large file is its SHA-256. That of a small one is git's SHA-1, or on some mirrors a plain one."""
    size = path.stat().st_size
    etag = expected.etag or ""
    if expected.size not in (size, None):
        return False
    if re.fullmatch("[0-9a-f]{64}", etag):
        digests = [hashlib.sha256()]
    elif re.fullmatch("[0-9a-f]{40}", etag):
        digests = [hashlib.sha1(b"blob %d\0" % size), hashlib.sha1()]
    else:
        return True
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            for digest in digests:
                digest.update(chunk)
    return any(digest.hexdigest() == etag for digest in digests)
