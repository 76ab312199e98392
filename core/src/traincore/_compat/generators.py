"""The one default generator for which torch has no public name."""

import torch


def mps_generator() -> torch.Generator:
    return torch.mps._get_default_mps_generator()
