"""The models of the training benchmark, in bf16: full width, few layers, and batches that fill the GPU."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LATENTS, _TIME_WIDTH = 16, 512


class Task(NamedTuple):
    model: nn.Module
    loss: Callable[[], Tensor]


def llama(batch: int = 12) -> Task:
    """Three layers of Llama 3.2 1B."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=3,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=4096,
        use_cache=False,
    )
    model = LlamaForCausalLM(config).bfloat16()
    ids, labels = torch.randint(config.vocab_size, (2, batch, 1024))
    return Task(model, lambda: _cross_entropy(model(ids).logits, labels))


def bert(batch: int = 80) -> Task:
    """Four layers of BERT base, with its dropout."""
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(num_hidden_layers=4)
    model = BertForSequenceClassification(config).bfloat16()
    ids, labels = torch.randint(config.vocab_size, (batch, 512)), torch.randint(2, (batch,))
    return Task(model, lambda: _cross_entropy(model(ids).logits, labels))


def resnet(batch: int = 192) -> Task:
    """All of ResNet-50, channels-last, with the parameters of its norms in f32."""
    from transformers import ResNetConfig, ResNetForImageClassification

    model = ResNetForImageClassification(ResNetConfig(num_labels=1000))
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            module.to(dtype=torch.bfloat16, memory_format=torch.channels_last)
    images, labels = _images(batch, 3, 224), torch.randint(1000, (batch,))
    return Task(model, lambda: _cross_entropy(model(images).logits, labels))


class _Block(nn.Module):
    """The residual block of DDPM."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first, self.second = _norm_and_convolve(inputs, outputs), _norm_and_convolve(outputs, outputs)
        self.time = nn.Linear(_TIME_WIDTH, outputs)
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return self.shortcut(x) + self.second(self.first(x) + self.time(time)[:, :, None, None])


class _UNet(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.stem = nn.Conv2d(_LATENTS, width, 3, padding=1)
        self.encoder = nn.ModuleList([_Block(width, width), _Block(width, width)])
        self.down = nn.Conv2d(width, width, 3, stride=2, padding=1)
        self.middle = nn.ModuleList([_Block(width, 2 * width), _Block(2 * width, 2 * width)])
        self.up = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
        self.decoder = _Block(2 * width, width)
        self.head = _norm_and_convolve(width, _LATENTS)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        skip = self.stem(x)
        for block in self.encoder:
            skip = block(skip, time)
        x = self.down(skip)
        for block in self.middle:
            x = block(x, time)
        return self.head(self.decoder(torch.cat([self.up(x), skip], 1), time))


def unet(batch: int = 24) -> Task:
    """A diffusion U-Net of two levels, channels-last, that predicts the noise in 128 x 128 latents."""
    model = _UNet().to(dtype=torch.bfloat16, memory_format=torch.channels_last)
    latents, noise = _images(batch, _LATENTS, 128), _images(batch, _LATENTS, 128)
    time = torch.randn(batch, _TIME_WIDTH, dtype=torch.bfloat16)
    return Task(model, lambda: F.mse_loss(model(latents + noise, time).float(), noise.float()))


def _norm_and_convolve(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.GroupNorm(32, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1))


def _images(batch: int, channels: int, side: int) -> Tensor:
    return torch.randn(batch, side, side, channels, dtype=torch.bfloat16).permute(0, 3, 1, 2)


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())


MODELS: dict[str, Callable[[], Task]] = {"llama": llama, "bert": bert, "resnet": resnet, "unet": unet}
