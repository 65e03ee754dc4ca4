"""Importing this registers every rule."""

from normgen.torch.translation import (  # noqa: F401
    complex_numbers,
    constants,
    elementwise,
    indexing,
    losses,
    movement,
    products,
    randomness,
    resampling,
    scatters,
    slices,
    statistics,
    windows,
)
