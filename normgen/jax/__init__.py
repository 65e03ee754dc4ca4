"""Ops as JAX functions."""

from normgen.jax.function import wrap

__all__ = ["wrap"]
