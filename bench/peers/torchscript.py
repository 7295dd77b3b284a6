"""Gives back the name `torch.jit.script`, which PyTorch has made private. Import it before a peer that uses it."""

import torch

torch.jit.script = torch.jit._script.script  # type: ignore[attr-defined]
