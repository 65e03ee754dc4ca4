"""The models of the training benchmark, from timm, transformers and diffusers, with random weights."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BATCHES = (8, 32, 256)
IMAGE_SIDE, LATENT_SIDE = 224, 64
PROMPT_TOKENS, NEW_TOKENS = 32, 16
_VOCABULARY = 4096  # small, so that the logits do not hide the layers


class Task(NamedTuple):
    build: Callable[[], nn.Module]
    inputs: Callable[[int], tuple[Tensor, ...]]  # of the batch size
    run: Callable[..., Tensor]  # of the model and the inputs; gives the loss if it trains
    batches: tuple[int, ...] = BATCHES
    trains: bool = True


def _image_task(
    name: str,
    batches: tuple[int, ...] = BATCHES,
    layout: torch.memory_format = torch.channels_last,
    autocast: bool = False,
) -> Task:
    dtype = torch.float32 if autocast else torch.bfloat16

    def build() -> nn.Module:
        import timm

        return timm.create_model(name).to(dtype=dtype, memory_format=layout)

    def inputs(batch: int) -> tuple[Tensor, ...]:
        images = torch.randn(batch, 3, IMAGE_SIDE, IMAGE_SIDE, dtype=dtype)
        return images.contiguous(memory_format=layout), torch.randint(1000, (batch,))

    return Task(build, inputs, _classify_under_autocast if autocast else _classify, batches)


def _classify(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    return _cross_entropy(model(images), labels)


def _evaluating(task: Task) -> Task:
    return task._replace(run=torch.no_grad()(task.run), trains=False)


def _classify_under_autocast(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    with torch.autocast(images.device.type, torch.bfloat16):
        return _classify(model, images, labels)


def _qwen3(layers: int) -> nn.Module:
    """The layers of Qwen3 1.7B."""
    widths = {"hidden_size": 2048, "intermediate_size": 6144, "head_dim": 128}
    return _decoder("qwen3", num_hidden_layers=layers, num_attention_heads=16, **widths)


def _llama() -> nn.Module:
    """Three layers of Llama 3.2 1B."""
    widths = {"hidden_size": 2048, "intermediate_size": 8192}
    return _decoder("llama", num_hidden_layers=3, num_attention_heads=32, **widths)


def _decoder(kind: str, **settings: Any) -> nn.Module:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(
        kind, num_key_value_heads=8, vocab_size=_VOCABULARY, eos_token_id=None, use_cache=False, **settings
    )
    return AutoModelForCausalLM.from_config(config).bfloat16()


def _bert() -> nn.Module:
    from transformers import BertConfig, BertForSequenceClassification

    return BertForSequenceClassification(BertConfig()).bfloat16()


def _next_tokens(batch: int, length: int | None = None) -> tuple[Tensor, ...]:
    return torch.randint(_VOCABULARY, (2, batch, length or min(128, 8192 // batch))).unbind()


def _sentences(batch: int, length: int = 128) -> tuple[Tensor, ...]:
    return torch.randint(_VOCABULARY, (batch, length)), torch.randint(2, (batch,))


def _predict(model: nn.Module, ids: Tensor, labels: Tensor) -> Tensor:
    return _cross_entropy(model(ids).logits, labels)


def _prompts(batch: int) -> tuple[Tensor, ...]:
    ids = torch.randint(_VOCABULARY, (batch, PROMPT_TOKENS))
    return ids, torch.ones_like(ids)


def _generate(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    return model.generate(
        ids, attention_mask=mask, max_new_tokens=NEW_TOKENS, do_sample=False, use_cache=True
    )


def _unet() -> nn.Module:
    from diffusers import UNet2DModel

    model = UNet2DModel(
        in_channels=16,
        out_channels=16,
        block_out_channels=(128, 256, 256),
        down_block_types=("DownBlock2D",) * 3,
        up_block_types=("UpBlock2D",) * 3,
        layers_per_block=1,
        attention_head_dim=64,
    )
    return model.bfloat16().to(memory_format=torch.channels_last)


def _noisy_latents(batch: int) -> tuple[Tensor, ...]:
    latents, noise = torch.randn(2, batch, LATENT_SIDE, LATENT_SIDE, 16).permute(0, 1, 4, 2, 3)
    return (latents + noise).bfloat16(), torch.randint(1000, (batch,)), noise


def _denoise(model: nn.Module, latents: Tensor, times: Tensor, noise: Tensor) -> Tensor:
    return F.mse_loss(model(latents, times).sample.float(), noise)


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())


EAGER = {
    "resnet50": _image_task("resnet50"),
    "resnet50-nchw": _image_task("resnet50", (32, 256), layout=torch.contiguous_format),
    "resnet50-autocast": _image_task("resnet50", (32, 256), autocast=True),
    "resnet50-eval": _evaluating(_image_task("resnet50", (8, 256))),
    "convnextv2": _image_task("convnextv2_tiny", (8, 32, 128, 256)),
    "efficientnet": _image_task("efficientnet_b0", (8, 32, 128, 256)),
    "vit": _image_task("vit_small_patch16_224", layout=torch.contiguous_format),
    "vit-eval": _evaluating(_image_task("vit_small_patch16_224", (8, 256), torch.contiguous_format)),
    "swin": _image_task("swin_tiny_patch4_window7_224", layout=torch.contiguous_format),
    "qwen3": Task(
        partial(_qwen3, 6),
        lambda batch: _next_tokens(batch, 1024 if batch == 4 else None),
        _predict,
        (4, *BATCHES),
    ),
    "qwen3-generate": Task(partial(_qwen3, 14), _prompts, _generate, (1, *BATCHES), trains=False),
    "llama": Task(_llama, _next_tokens, _predict),
    "bert": Task(_bert, _sentences, _predict),
    "unet": Task(_unet, _noisy_latents, _denoise),
}
