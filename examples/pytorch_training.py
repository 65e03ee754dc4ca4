"""Trains a small model whose norm is written as a formula: `python examples/pytorch_training.py [--compile]`.

It uses the GPU if there is one, and the reference evaluator otherwise.
"""

import sys

import torch
from torch import nn

import normgen
import normgen.torch

ops = normgen.loads("""
op add_rms_norm(x: [..., D], residual: [..., D], weight: [D], eps = 1e-6) -> (y, h: like(residual)) {
    h = cast(x + residual, residual)
    y = h * rsqrt(mean(h * h, D) + eps) * weight
}
""")


class Model(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first_norm = normgen.torch.LayerNorm(width)
        self.hidden, self.head = nn.Linear(width, width), nn.Linear(width, 1)
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y, _stream = ops.add_rms_norm(self.hidden(self.first_norm(x)), x, self.weight)
        return self.head(y).squeeze(-1)


def train(compiled: bool) -> list[float]:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Model(64).to(device)
    forward = torch.compile(model, fullgraph=True) if compiled else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    losses = []
    for _ in range(60):
        x = torch.randn(256, 64, device=device)
        loss = nn.functional.mse_loss(forward(x), x[:, 0] - x[:, 1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    first, *_, last = train("--compile" in sys.argv)
    print(f"the loss fell from {first:.3f} to {last:.3f}")
