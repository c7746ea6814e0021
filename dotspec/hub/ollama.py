"""Models that Ollama has already downloaded. Its folder is only read, and Ollama need not be running.

manifests/HOST/NAMESPACE/NAME/TAG is JSON that lists a model's layers, and each layer is a file in blobs/.
"""

import json
import os
import re
from pathlib import Path

from dotspec.errors import ModelError
from dotspec.gguf_loader import GGUFFile

_DEFAULTS = ("registry.ollama.ai", "library")  # the host and the namespace
_SERVICE_FOLDER = Path("/usr/share/ollama/.ollama/models")  # where the Linux service keeps them
_DIGEST = re.compile("sha256[:-]([0-9a-fA-F]{64})")


def model_file(name: str) -> Path:
    layers = _layers(name)
    if "adapter" in layers:
        raise ModelError(f"ollama:{name} needs a LoRA adapter, which dotspec does not apply. Name its base model.")
    if "model" not in layers:
        raise ModelError(f"ollama:{name} has no GGUF file: it runs in the cloud, or on MLX. Pull another tag.")
    return layers["model"]


def head_file(name: str) -> Path | None:
    """The model's draft layer, if that is an MTP side file."""
    path = _layers(name).get("draft")
    return path if path and GGUFFile(path).is_side_file else None


def _layers(name: str) -> dict[str, Path]:
    """The blob of each kind of layer."""
    manifest = _find_manifest(name)
    try:
        return {
            layer["mediaType"].rpartition(".")[2]: manifest.parents[4] / "blobs" / f"sha256-{digest[1]}"
            for layer in json.loads(manifest.read_bytes())["layers"] or ()
            if (digest := _DIGEST.fullmatch(layer["digest"]))
        }
    except OSError as error:
        raise ModelError(f"Cannot read {manifest}: {error.strerror}.") from error
    except (ValueError, RecursionError, LookupError, TypeError, AttributeError) as error:
        raise ModelError(f"{manifest} is damaged. Run `ollama pull {name}` again.") from error


def _find_manifest(name: str) -> Path:
    """As in Ollama, case does not count, and the tag is "latest" unless it is given."""
    *path, last = name.lower().split("/")
    model, _, tag = last.partition(":")
    wanted = (*_DEFAULTS[: max(0, 2 - len(path))], *path, model, tag or "latest")
    chosen = os.environ.get("OLLAMA_MODELS")
    folders = [Path(chosen).expanduser()] if chosen else [Path.home() / ".ollama" / "models", _SERVICE_FOLDER]
    manifests = [file for folder in folders for file in _manifests(folder)]
    for file in manifests:
        if tuple(part.lower() for part in file.parts[-4:]) == wanted:
            return file
    have = (
        f"It has: {', '.join(map(_short_name, manifests))}." if manifests else "Set OLLAMA_MODELS if it is elsewhere."
    )
    raise ModelError(
        f"ollama:{name} is not in Ollama's folder ({' or '.join(map(str, folders))}), or that cannot be read. "
        f"Run `ollama pull {name}`. {have}"
    )


def _manifests(folder: Path) -> list[Path]:
    return sorted(folder.glob("manifests/*/*/*/*")) if os.path.isdir(folder) else []  # Path.is_dir may raise


def _short_name(manifest: Path) -> str:
    path = "/".join(manifest.parts[-4:-1]).removeprefix(f"{_DEFAULTS[0]}/").removeprefix(f"{_DEFAULTS[1]}/")
    return f"{path}:{manifest.name}"
