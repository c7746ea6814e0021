"""A Hugging Face checkpoint becomes a GGUF file, with its MTP head kept and without torch.

source.py finds the folder and checkpoint.py reads it. families.py says which tensor becomes which, vocabulary.py
carries the tokenizer over, and writer.py streams the result to disk.
"""

from dotspec.convert.writer import QUANTS, convert

__all__ = ["QUANTS", "convert"]
