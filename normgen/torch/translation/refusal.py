"""The error for code that no op can stand in for."""

import re
from collections.abc import Callable
from typing import Any

import torch

from normgen.errors import Error

# What the language cannot say, with a pattern of the operators' names.
_BEYOND_THE_LANGUAGE = {
    "sorting of a long dimension": "(nan)?median|(nan)?quantile|kthvalue|mode|randperm",
    "Fourier transforms": "_?fft_.*|i?stft",
    "factorizations of matrices": "linalg_(cholesky|det|eig|inv|lstsq|lu|pinv|qr|slogdet|solve|svd).*",
    "recurrences but `linear_scan`": "(lstm|gru|rnn_tanh|rnn_relu)|ctc_loss",
    "such special function": "(l|di|poly|i)gammac?|erfinv|i0|special_(.*bessel.*|i[01]e?|ndtri|zeta)",
}
_FOR_TENSOR_CORES = "scaled_dot_product_attention|_scaled_(dot_product|mm).*|_grouped_mm|_int_mm"


class Untranslatable(Error):
    """Something is left to PyTorch. The message says why."""


Refuse = Callable[[str], Untranslatable]  # remembers a reason, in case the traced code catches the error

NO_RULE = "the translator has no rule for it, though the language may be able to say it"
LARGE_PRODUCT = "it is a large matrix product, and ops use no tensor cores"
SIZE_FROM_DATA = "the size of its result depends on the data, which the language cannot say"


def why_no_rule(name: str, operator: Any) -> str:
    if torch.Tag.dynamic_output_shape in operator.tags or name.startswith(("unique", "nonzero", "argwhere")):
        return SIZE_FROM_DATA
    if re.fullmatch(_FOR_TENSOR_CORES, name):
        return LARGE_PRODUCT
    kinds = (kind for kind, names in _BEYOND_THE_LANGUAGE.items() if re.fullmatch(names, name))
    return next((f"the language has no {kind}" for kind in kinds), NO_RULE)
