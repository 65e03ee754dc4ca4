"""Trains a critic with a gradient penalty beside plain PyTorch: `python examples/gradient_penalty.py`.

The penalty is the length of a gradient, so each step differentiates the norms twice.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

import normgen

WIDTH, GROUPS = 16, 4

ops = normgen.loads("""
use std

op group_norm_tanh(x: [N, (G K), ...], weight: [(G K)], G = 4) -> y {
    y = tanh(standardize(x, K, ..., eps = 1e-5) * weight)
}
""")


def in_pytorch(x: Tensor, weight: Tensor) -> Tensor:
    return functional.group_norm(x, GROUPS, weight, eps=1e-5).tanh()


class Critic(nn.Module):
    def __init__(self, norm: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.norm, self.weights = norm, nn.Parameter(torch.ones(2, WIDTH))
        self.convolutions = nn.ModuleList([nn.Conv2d(3, WIDTH, 3), nn.Conv2d(WIDTH, WIDTH, 3)])
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, images: Tensor) -> Tensor:
        for convolution, weight in zip(self.convolutions, self.weights, strict=True):
            images = self.norm(convolution(images), weight)
        return self.head(images.mean((2, 3)))


def train(norm: Callable[[Tensor, Tensor], Tensor], steps: int = 20) -> list[float]:
    torch.manual_seed(0)
    # In float64, so that the two runs can be compared closely.
    options = {"device": "cuda" if torch.cuda.is_available() else "cpu", "dtype": torch.float64}
    critic, losses = Critic(norm).to(**options), []
    optimizer = torch.optim.Adam(critic.parameters(), lr=0.01)
    for _ in range(steps):
        real, fake = torch.randn(8, 3, 8, 8, **options).cumsum(3), torch.randn(8, 3, 8, 8, **options)
        between = torch.lerp(real, fake, torch.rand(8, 1, 1, 1, **options)).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        penalty = (slope.flatten(1).norm(dim=1) - 1).square().mean()
        loss = critic(fake).mean() - critic(real).mean() + 10 * penalty
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    print("step    normgen    PyTorch")
    for step, (ours, theirs) in enumerate(zip(train(ops.group_norm_tanh), train(in_pytorch), strict=True)):
        print(f"{step:4} {ours:10.6f} {theirs:10.6f}")
