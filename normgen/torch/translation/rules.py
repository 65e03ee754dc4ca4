"""Importing this registers every rule."""

from normgen.torch.translation import (  # noqa: F401
    complex_numbers,
    constants,
    elementwise,
    indexing,
    joins,
    losses,
    movement,
    norms,
    products,
    randomness,
    rankings,
    resampling,
    scatters,
    slices,
    statistics,
    windows,
)
