"""What the names of a repository's files say about them.

A repository on the hub usually holds one model in many quantizations, some split into parts, beside files that are not
the model: vision projectors, and drafters of several kinds. Only names can tell these apart before a download.
"""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from dotspec.gguf_loader import SPLIT_SUFFIX, split_names

_QUANT = re.compile(r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q|B?F|FP|MXFP|NVFP)(?P<bits>\d+)(?:_[A-Z0-9]+)*(?![A-Z0-9])")
_DRAFTER = re.compile(r"(^|/)mtp[-/]|assistant", re.IGNORECASE)
_UNSUPPORTED_DRAFTER = re.compile(r"(?i:(^|/)(eagle3|dflash|dspark)[-/])|-(eagle3|dflash|dspark)-")


def gguf_files(names: Iterable[str]) -> list[str]:
    """Models and drafters. A split set goes by the name of its first part."""
    return sorted({split_names(name)[0] for name in names if _is_language_model(name.lower())})


def is_drafter(name: str) -> bool:
    return bool(_DRAFTER.search(name) or _UNSUPPORTED_DRAFTER.search(name))


def models(names: Iterable[str]) -> list[str]:
    """Drafters count as models only where there is nothing else, as in a repository named by `draft=`."""
    files = gguf_files(names)
    return [name for name in files if not is_drafter(name)] or files


def matching(names: list[str], wanted: str) -> list[str]:
    """The files that `wanted` can mean: it is a file's name, a quantization, any whole words of a name, or empty."""
    if not wanted:
        return models(names)
    first_part = split_names(wanted)[0]
    as_words = re.compile(rf"(^|[-_./]){re.escape(wanted)}([-./]|$)", re.IGNORECASE)
    return (
        [name for name in gguf_files(names) if name == first_part]
        or [name for name in gguf_files(names) if PurePosixPath(name).name == first_part]
        or [name for name in models(names) if _quant(name) == wanted.upper()]
        or [name for name in models(names) if as_words.search(name)]
    )


def shortest_choice(names: list[str], name: str) -> str:
    """What to write after the colon for this file: its quantization if no other model has it, or else its name."""
    quant = _quant(name)
    return quant if quant and not is_drafter(name) and matching(names, quant) == [name] else name


def drafter_for(names: list[str], model: str) -> str | None:
    """The MTP side file or Gemma assistant that goes with a model."""
    drafters = set(gguf_files(names)) - set(models(names))
    return next(iter(drafters_for(drafters, model)), None)


def drafters_for(drafters: Iterable[str], model: str) -> list[str]:
    """Those of a kind that dotspec runs, the nearest to the model first."""

    def distance(name: str) -> tuple[int, bool, int, int]:
        """A repository may hold several models, so the name counts first. Ties go to the finer quantization."""
        shared_words = len(_words(name) & _words(model))
        return -shared_words, _quant(name) != _quant(model), abs(_bits(name) - _bits(model)), -_bits(name)

    return sorted(sorted(name for name in drafters if not _UNSUPPORTED_DRAFTER.search(name)), key=distance)


def _is_language_model(name: str) -> bool:
    is_importance_matrix = "imatrix" in name and not _quant(name)  # models made with one also carry the word
    return name.endswith(".gguf") and "mmproj" not in name and not is_importance_matrix


def _quant(name: str) -> str:
    """The quantization in a file's name, such as Q4_K_M or UD-Q4_K_XL. Empty if there is none."""
    found = [match[0] for match in _QUANT.finditer(name.upper())]
    return found[-1] if found else ""


def _bits(name: str) -> int:
    match = _QUANT.match(_quant(name))
    return int(match["bits"]) if match else 16


def _words(name: str) -> set[str]:
    return set(re.findall("[A-Z0-9]+", _QUANT.sub("", SPLIT_SUFFIX.sub(".gguf", name).upper())))
