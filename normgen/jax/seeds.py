"""JAX's keys and random bits as the seed of a `dropout` or a `uniform`."""

from typing import Any

import jax
import numpy as np

from normgen.errors import CallError


def as_seed(op: str, name: str, value: Any) -> Any:
    """A key gives 32 random bits, and 32 unsigned bits are read as signed. Anything else stays as it is."""
    if not isinstance(value, jax.Array | np.ndarray | np.generic):
        return value
    is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    if is_key and value.shape:
        raise CallError(f"{op}: `{name}` takes one key, not an array of them; pick one, or use `jax.vmap`")
    if is_key or (value.dtype == np.uint32 and value.shape == (2,)):  # as `jax.random.PRNGKey` gives
        value = jax.random.bits(jax.numpy.asarray(value), (), np.uint32)
    return jax.lax.bitcast_convert_type(value, np.int32) if value.dtype == np.uint32 else value
