"""Models that Ollama has already downloaded. Its folder is only read, and Ollama need not be running.

manifests-v2/HOST/NAMESPACE/NAME/TAG, or the same under manifests/, is JSON that lists a model's layers. Each layer is
a file in blobs/. A manifest may instead list other manifests, one for each of Ollama's runners.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dotspec.errors import ModelError
from dotspec.gguf_loader import ASSISTANTS, GGUFFile

_STORES = ("manifests-v2", "manifests")  # where a name is in both, Ollama takes the first
_PUBLIC_HOST = re.compile(r"^(ollama\.com|registry\.ollama\.ai)/")  # as the two stores spell it
_SERVICE_FOLDER = Path("/usr/share/ollama/.ollama/models")  # where the Linux service keeps them
_DIGEST = re.compile("sha256[:-]([0-9a-fA-F]{64})")
_RUNNERS = ("llamacpp", "ggml")  # those that run GGUF files, the best first

_PARAMETERS = {  # each PARAMETER that bears on the text, and its key after "general.sampling."
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
    "presence_penalty": "penalty_presence",
    "frequency_penalty": "penalty_frequency",
    "seed": "seed",
    "num_predict": "max_tokens",
    "stop": "stop",
}

# Some of Ollama's files have a template only in Go's language. Its markers tell which turns the model was trained on.
_TEMPLATES = {
    "<start_of_turn>": (
        "{% for m in messages %}<start_of_turn>{{ 'model' if m.role == 'assistant' else 'user' }}\n"
        "{{ m.content }}<end_of_turn>\n{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
    ),
    "<|im_start|>user\n": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
}


def model_file(name: str) -> Path:
    layers = _layers(name)
    if "adapter" in layers:
        raise ModelError(f"ollama:{name} needs a LoRA adapter, which dotspec does not apply. Name its base model.")
    if "model" not in layers:
        raise ModelError(
            f"ollama:{name} has no GGUF file: it runs in the cloud, or on MLX. "
            f"Run `ollama pull {name} --runner llamacpp`, or pull another tag."
        )
    return layers["model"]


def head_file(name: str) -> Path | None:
    """The model's draft layer, if that is an MTP side file or a Gemma assistant."""
    path = _layers(name).get("draft")
    if path is None:
        return None
    file = GGUFFile(path)
    return path if file.architecture in ASSISTANTS or file.is_side_file else None


def apply_modelfile(name: str, metadata: dict[str, Any]) -> None:
    """Add the model's SYSTEM, MESSAGE and PARAMETER lines to its file's keys."""
    layers = _layers(name)
    with _reading(name):
        if "system" in layers and (system := layers["system"].read_text("utf-8")):
            metadata["general.system_prompt"] = system
        if "messages" in layers:
            messages = json.loads(layers["messages"].read_bytes()) or ()
            metadata["general.messages"] = [{"role": each["role"], "content": each["content"]} for each in messages]
        parameters = json.loads(layers["params"].read_bytes()) if "params" in layers else None
        for parameter, value in (parameters or {}).items():
            is_unset = parameter in ("seed", "num_predict") and value < 0
            if parameter in _PARAMETERS and not is_unset:
                metadata[f"general.sampling.{_PARAMETERS[parameter]}"] = value
        go_template = layers["template"].read_text("utf-8") if "template" in layers else ""
    for marker, template in _TEMPLATES.items():
        if marker in go_template:
            metadata.setdefault("tokenizer.chat_template", template)


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    again = f"Run `ollama pull {name}`, or `ollama create`, again."
    try:
        yield
    except OSError as error:
        raise ModelError(f"Cannot read {error.filename}, a part of ollama:{name}: {error.strerror}. {again}") from error
    except (ValueError, RecursionError, LookupError, TypeError, AttributeError) as error:
        raise ModelError(f"The manifest or the settings of ollama:{name} are damaged. {again}") from error


def _layers(name: str) -> dict[str, Path]:
    """The blob of each kind of layer."""
    path = _find_manifest(name)
    blobs = path.parents[4] / "blobs"
    with _reading(name):
        manifest = json.loads(path.read_bytes())
        if manifest.get("manifests"):
            manifest = _gguf_manifest(manifest["manifests"], blobs)
        return {layer["mediaType"].rpartition(".")[2]: _blob(layer, blobs) for layer in manifest["layers"] or ()}


def _gguf_manifest(listed: list[dict[str, Any]], blobs: Path) -> dict[str, Any]:
    """An entry holds its manifest or points to it. A pull fetches those of only one runner."""
    for entry in (entry for runner in _RUNNERS for entry in listed if entry.get("runner") == runner):
        if entry.get("layers"):
            return entry
        if _blob(entry, blobs).exists():
            return json.loads(_blob(entry, blobs).read_bytes())
    return {"layers": []}


def _blob(entry: dict[str, Any], blobs: Path) -> Path:
    digest = _DIGEST.fullmatch(entry["digest"])
    if digest is None:
        raise ValueError(entry["digest"])
    return blobs / f"sha256-{digest[1]}"


def _find_manifest(name: str) -> Path:
    """As in Ollama, case does not count, and the tag is "latest" unless it is given."""
    wanted = _short_name(name if ":" in name.rpartition("/")[2] else f"{name}:latest").lower()
    chosen = os.environ.get("OLLAMA_MODELS")
    folders = [Path(chosen).expanduser()] if chosen else [Path.home() / ".ollama" / "models", _SERVICE_FOLDER]
    stored: dict[str, Path] = {}
    for folder in filter(os.path.isdir, folders):  # Path.is_dir may raise
        for file in (file for store in _STORES for file in sorted(folder.glob(f"{store}/*/*/*/*"))):
            stored.setdefault(_short_name(f"{'/'.join(file.parts[-4:-1])}:{file.name}"), file)
    for stored_name, file in stored.items():
        if stored_name.lower() == wanted:
            return file
    have = f"It has: {', '.join(stored)}." if stored else "Set OLLAMA_MODELS if it is elsewhere."
    raise ModelError(
        f"ollama:{name} is not in Ollama's folder ({' or '.join(map(str, folders))}), or that cannot be read. "
        f"Run `ollama pull {name}`. {have}"
    )


def _short_name(name: str) -> str:
    """Without the host and the namespace, where they are the usual ones."""
    return _PUBLIC_HOST.sub("", name).removeprefix("library/")
