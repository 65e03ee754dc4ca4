"""The models of the backend's benchmark: real widths and vocabularies, a few layers, and random weights.

Each entry takes `small`, which shrinks it for a test on the CPU. It gives the model, and a function that runs
one step of the model or of a compiled twin, with no optimizer, and returns a number to compare.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Step = Callable[[Any], Tensor]
Built = tuple[nn.Module, Step]
BF16 = torch.bfloat16
_PROMPT_TOKENS, _NEW_TOKENS = 128, 8


def _training(loss_of: Step) -> Step:
    def step(model: Any) -> Tensor:
        loss = loss_of(model)
        loss.backward()
        model.zero_grad()
        return loss.detach()

    return step


def _inference(result_of: Step) -> Step:
    return torch.no_grad()(lambda model: result_of(model).flatten()[:4096].float().square().mean())


def _unmasked() -> str:
    """The name of PyTorch's attention with no mask but the causal one.

    While it is traced, transformers cannot tell that nothing is padded or packed, so it builds a dense mask,
    which rules out flash attention. It builds none for an attention whose name it has no mask function for.
    """
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    AttentionInterface.register("unmasked", sdpa_attention_forward)
    return "unmasked"


def _language_model(small: bool, kind: str, **sizes: Any) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    shrunk = {"num_hidden_layers": 1, "vocab_size": 100, "hidden_size": 64, "intermediate_size": 32}
    config = AutoConfig.for_model(kind, **sizes | (shrunk if small else {}))
    return AutoModelForCausalLM.from_config(config).to(BF16)


class _LossAlone(nn.Module):
    """The caller never sees the logits."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(input_ids=ids, labels=ids).loss


def decoder(kind: str, sizes: dict[str, Any], loss_alone: bool, small: bool) -> Built:
    model = _language_model(small, kind, use_cache=False, attn_implementation=_unmasked(), **sizes)
    ids = torch.randint(model.config.vocab_size, (1, 8) if small else (4, 1024))
    if loss_alone:
        return _LossAlone(model), _training(lambda model: model(ids))
    return model, _training(lambda model: model(input_ids=ids, labels=ids).loss)


def _generation(small: bool) -> Built:
    """A prompt, and then one token at a time, with a cache of fixed size."""
    from transformers import StaticCache

    model = _language_model(small, "llama", **_DECODERS["llama"][1]).eval()
    prompt = torch.randint(model.config.vocab_size, (2, 4) if small else (16, _PROMPT_TOKENS))
    later = torch.randint(model.config.vocab_size, (_NEW_TOKENS, len(prompt), 1)).unbind()
    cache = StaticCache(model.config, max_cache_len=prompt.shape[1] + _NEW_TOKENS)
    with torch.no_grad():
        model(input_ids=prompt, past_key_values=cache)  # which allocates it

    def generate(model: Any) -> Tensor:
        cache.reset()
        for ids in (prompt, *later):
            logits = model(input_ids=ids, past_key_values=cache, logits_to_keep=1).logits
        return logits

    return model, _inference(generate)


def _bert(small: bool) -> Built:
    from transformers import BertConfig, BertForMaskedLM

    config = BertConfig(num_hidden_layers=1 if small else 6, attn_implementation=_unmasked())
    config.vocab_size = 100 if small else config.vocab_size
    ids = torch.randint(config.vocab_size, (2, 8) if small else (32, 512))
    return BertForMaskedLM(config).to(BF16), _training(lambda model: model(input_ids=ids, labels=ids).loss)


def _whisper(small: bool) -> Built:
    from transformers import WhisperConfig, WhisperModel

    widths = {"d_model": 768, "encoder_ffn_dim": 3072, "encoder_attention_heads": 12, "decoder_layers": 0}
    config = WhisperConfig(
        encoder_layers=1 if small else 6, max_source_positions=4 if small else 1500, **widths
    )
    sounds = torch.randn(2 if small else 12, config.num_mel_bins, 2 * config.max_source_positions, dtype=BF16)
    model = WhisperModel(config).encoder.to(BF16)
    return model, _training(lambda model: model(sounds).last_hidden_state[..., :8].float().square().mean())


def classifier(name: str, batch: int, layout: torch.memory_format, small: bool, **settings: Any) -> Built:
    import timm

    images = torch.randn(2 if small else batch, 3, 224, 224).contiguous(memory_format=layout)

    def loss_of(model: Any) -> Tensor:
        with torch.autocast(images.device.type, BF16, enabled=not small):
            return model(images).float().square().mean()

    return timm.create_model(name, **settings).to(memory_format=layout), _training(loss_of)


def _in_bf16(model: nn.Module) -> nn.Module:
    return nn.Module.to(model, BF16)  # diffusers' own `to` warns


def _flux(small: bool) -> Built:
    from diffusers import FluxTransformer2DModel

    pixels, words, doubles, singles, heads = (16, 4, 1, 1, 1) if small else (4096, 512, 2, 4, 24)
    model = FluxTransformer2DModel(num_layers=doubles, num_single_layers=singles, num_attention_heads=heads)
    inputs = {
        "hidden_states": torch.randn(1, pixels, 64, dtype=BF16),
        "encoder_hidden_states": torch.randn(1, words, 4096, dtype=BF16),
        "pooled_projections": torch.randn(1, 768, dtype=BF16),
        "timestep": torch.rand(1, dtype=BF16),
        "img_ids": torch.rand(pixels, 3),
        "txt_ids": torch.zeros(words, 3),
    }
    return _in_bf16(model).eval(), _inference(lambda model: model(**inputs, return_dict=False)[0])


def _wan(small: bool) -> Built:
    from diffusers import WanTransformer3DModel

    layers, heads, width, words = (1, 1, 64, 8) if small else (4, 12, 8960, 512)
    model = WanTransformer3DModel(num_layers=layers, num_attention_heads=heads, ffn_dim=width)
    video = torch.randn((1, 16, 1, 4, 4) if small else (1, 16, 5, 60, 104), dtype=BF16)
    inputs = video, torch.tensor([500]), torch.randn(1, words, 4096, dtype=BF16)
    return _in_bf16(model).eval(), _inference(lambda model: model(*inputs, return_dict=False)[0])


def _image_decoder(small: bool) -> Built:
    from diffusers import AutoencoderKL

    model = AutoencoderKL(
        block_out_channels=(32,) * 4 if small else (128, 256, 512, 512),
        layers_per_block=2,
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
    )
    latents = torch.randn((1, 4, 4, 4) if small else (1, 4, 128, 128), dtype=BF16)
    decoder = model.decoder.to(BF16, memory_format=torch.channels_last)
    return decoder.eval(), _inference(lambda model: model(latents))


def _video_decoder(small: bool) -> Built:
    from diffusers.models.autoencoders.autoencoder_kl_ltx import LTXVideoDecoder3d

    widths = (8, 16, 32, 32) if small else (128, 256, 512, 512)
    layers = (1 if small else 2,) * 5
    decoder = LTXVideoDecoder3d(block_out_channels=widths, layers_per_block=layers, inject_noise=(False,) * 5)
    latents = torch.randn((1, 128, 2, 2, 2) if small else (1, 128, 5, 16, 24), dtype=BF16)
    return decoder.to(BF16).eval(), _inference(lambda model: model(latents))


def _unet(small: bool) -> Built:
    """In NCHW, as diffusers makes it."""
    from diffusers import UNet2DModel

    model = UNet2DModel(
        in_channels=16,
        out_channels=16,
        block_out_channels=(32, 64, 64) if small else (128, 256, 256),
        down_block_types=("DownBlock2D",) * 3,
        up_block_types=("UpBlock2D",) * 3,
        layers_per_block=1,
        attention_head_dim=64,
    )
    latents = torch.randn((2, 16, 8, 8) if small else (48, 16, 64, 64), dtype=BF16)
    times = torch.randint(1000, latents.shape[:1])
    return _in_bf16(model), _training(lambda model: model(latents, times).sample.float().square().mean())


def _sizes(
    vocabulary: int, width: int, hidden: int, layers: int, *heads: int, **others: Any
) -> dict[str, Any]:
    names = (
        "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    )
    return dict(zip(names.split(), (vocabulary, width, hidden, layers, *heads), strict=True)) | others


_DECODERS = {
    "qwen3": ("qwen3", _sizes(151936, 1024, 3072, 10, 16, 8, head_dim=128)),
    "llama": ("llama", _sizes(128256, 2048, 8192, 8, 32, 8)),
    "gemma3": ("gemma3_text", _sizes(262144, 1152, 6912, 6, 4, 1, head_dim=256, sliding_window=1024)),
}
_EXPERTS = _sizes(50304, 2048, 1024, 3, 16, 16, num_experts=32, num_experts_per_tok=8, eos_token_id=None)
_LAST, _FIRST = torch.channels_last, torch.contiguous_format

MODELS: dict[str, Callable[[bool], Built]] = {
    **{name: partial(decoder, *settings, False) for name, settings in _DECODERS.items()},
    "resnet50": partial(classifier, "resnet50", 128, _LAST),
    "efficientnet": partial(classifier, "efficientnet_b0", 192, _LAST),
    "convnextv2": partial(classifier, "convnextv2_tiny", 128, _LAST, depths=(2, 2, 4, 2)),
    "vit": partial(classifier, "vit_base_patch16_224", 128, _FIRST, depth=6),
    "swin": partial(classifier, "swin_tiny_patch4_window7_224", 128, _FIRST, depths=(2, 2, 2, 2)),
    "flux": _flux,
    "wan": _wan,
    "image_decoder": _image_decoder,
    "olmoe": partial(decoder, "olmoe", _EXPERTS, False),
    "video_decoder": _video_decoder,
    "generation": _generation,
    "bert": _bert,
    "whisper": _whisper,
    "unet": _unet,
    **{f"{name}_loss": partial(decoder, *settings, True) for name, settings in _DECODERS.items()},
}
WITH_LIGER = {f"{name}_loss" for name in _DECODERS}
