"""More architectures at their real widths, whose regions the hunter takes. No step of these is timed."""

from collections.abc import Callable
from functools import partial

import torch

from benchmarks.models.compiled_models import MODELS, Built, classifier, decoder

_CONVOLUTIONAL = (
    "convnext_tiny densenet121 efficientnet_b0_gn mobilenetv3_large_100 regnety_016 resnetv2_50d_gn "
    "resnetv2_50d_evos resnetv2_50d_frn poolformer_s12 caformer_s18 maxvit_tiny_rw_224"
)
_TRANSFORMERS = "eva02_base_patch16_clip_224 xcit_small_12_p16_224"
_DECODERS: dict[str, dict[str, int | None]] = {
    "gemma2": {"attn_logit_softcapping": None},
    "nemotron": {"num_key_value_heads": 8},
    **{kind: {} for kind in ("olmo2", "cohere", "gpt2", "gpt_neox", "glm4", "phi3")},
}

ALL_MODELS: dict[str, Callable[[bool], Built]] = {
    **{name: build for name, build in MODELS.items() if not name.endswith("_loss")},
    **{name: partial(classifier, name, 128, torch.channels_last) for name in _CONVOLUTIONAL.split()},
    **{name: partial(classifier, name, 128, torch.contiguous_format) for name in _TRANSFORMERS.split()},
    **{kind: partial(decoder, kind, {"num_hidden_layers": 2} | of, False) for kind, of in _DECODERS.items()},
}
