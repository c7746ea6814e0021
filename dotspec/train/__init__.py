"""Give any model an MTP head, on a CPU and with no data set. docs/HEADS.md is the manual.

run.py shares out the time. In writing.py the model answers the tasks of prompts.py, and corpus.py keeps its chats and
hidden states. network.py is the head in torch, which fitting.py trains. Only those two import torch.
"""

from dotspec.train.run import Report, train_head

__all__ = ["Report", "train_head"]
