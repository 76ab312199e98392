"""`seed`: one number for every global generator."""

import random

import numpy as np
import torch

from traincore._recipes.arguments import check_count
from traincore._types.errors import ConfigError


def seed(n: int) -> None:
    """Seed Python's, NumPy's and torch's global generators, on every device."""
    check_count("The seed", n, least=0)
    if n >= 2**32:
        raise ConfigError(f"The seed must be below 2**32, as NumPy's must, but it is {n}.")
    random.seed(int(n))
    np.random.seed(n)
    torch.manual_seed(n)
