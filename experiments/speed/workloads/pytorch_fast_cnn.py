"""`FastCNN`, its recipe and ALIBI in PyTorch, with the images on the device."""

import numpy as np
import torch
from scipy import fft
from torch import nn
from torch.nn import functional

from experiments.speed.workloads.pytorch import DEVICE
from experiments.speed.workloads.work import CLASSES, EPSILON

WIDTHS, BATCH, SHIFT = (32, 96, 128), 256, 2
RATE, BIAS_RATE, HEAD_RATE = 0.09, 0.6, 7.5  # The last two are factors on the first.


def _norm(width: int) -> nn.Module:
    norm = nn.BatchNorm2d(width, momentum=0.4)
    norm.weight.requires_grad = False
    return norm


def _conv(before: int, width: int) -> nn.Module:
    conv = nn.Conv2d(before, width, 3, padding=1, bias=False)
    nn.init.dirac_(conv.weight.data[:before])
    return conv


class FastCNN(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        spatial, colour = (fft.dct(np.eye(n), norm="ortho") for n in (2, channels))
        basis = np.kron(np.kron(spatial, spatial), colour).reshape(2, 2, channels, -1)
        self.register_buffer("basis", torch.tensor(basis).permute(3, 2, 0, 1).float())
        self.whiten = nn.BatchNorm2d(4 * channels, 5e-4, 0.4, affine=False)
        layers = []
        for before, width in zip((8 * channels, *WIDTHS), WIDTHS, strict=False):
            layers += [_conv(before, width), nn.MaxPool2d(2), _norm(width), nn.GELU()]
            layers += [_conv(width, width), _norm(width), nn.GELU()]
        self.blocks = nn.Sequential(*layers)
        self.head = nn.Linear(WIDTHS[-1], CLASSES, bias=False)
        nn.init.normal_(self.head.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        padded = functional.pad(x, (0, 1, 0, 1), "replicate")
        white = self.whiten(functional.conv2d(padded, self.basis))
        x = self.blocks(functional.gelu(torch.cat([white, -white], 1)))
        return self.head(x.amax((2, 3))) / WIDTHS[-1]


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, three Newton-Schulz steps, and filters of a fixed norm."""

    def __init__(self, filters: list[torch.Tensor]) -> None:
        super().__init__(filters, {"lr": RATE})

    @torch.no_grad()
    def step(self) -> None:
        (group,) = self.param_groups
        for filters in group["params"]:
            state = self.state[filters]
            state["momentum"] = 0.6 * state.get("momentum", 0) + filters.grad
            x = (filters.grad + 0.6 * state["momentum"]).reshape(len(filters), -1)
            x = x / (x.norm() + 1e-8)
            for _ in range(3):
                gram = x @ x.T
                x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
            filters.mul_(len(filters) ** 0.5 / filters.norm())
            filters.sub_(x.reshape(filters.shape), alpha=group["lr"])


def _optimizers(model: nn.Module) -> list[torch.optim.Optimizer]:
    def with_axes(count: int) -> list[torch.Tensor]:
        return [p for p in model.parameters() if p.requires_grad and p.ndim == count]

    groups = [
        {"params": with_axes(1), "lr": BIAS_RATE * BATCH * RATE},
        {"params": with_axes(2), "lr": HEAD_RATE * BATCH * RATE},
    ]
    return [Muon(with_axes(4)), torch.optim.SGD(groups, momentum=0.85, nesterov=True)]


def _augmented(x: torch.Tensor) -> torch.Tensor:
    """Flips and shifts [batch, channels, side, side]."""
    batch, side = len(x), x.shape[-1]
    is_flipped = torch.rand(batch, 1, 1, 1, device=DEVICE) < 0.5
    x = functional.pad(torch.where(is_flipped, x.flip(3), x), (SHIFT,) * 4, "reflect")
    corners = torch.randint(2 * SHIFT + 1, (2, batch, 1), device=DEVICE)
    down, across = corners + torch.arange(side, device=DEVICE)
    rows = torch.arange(batch, device=DEVICE)[:, None, None]
    return x.movedim(1, -1)[rows, down[:, :, None], across[:, None]].movedim(-1, 1)


def _tensors(images: np.ndarray, labels: np.ndarray) -> tuple[torch.Tensor, ...]:
    x = torch.tensor(images.reshape(*images.shape[:3], -1), device=DEVICE)
    return x.movedim(-1, 1).float(), torch.tensor(labels, device=DEVICE).long()


def alibi(train: tuple, test: tuple, epochs: int) -> float:
    """Randomizes the labels, trains, and returns the test accuracy."""
    (x, y), (x_test, y_test) = _tensors(*train), _tensors(*test)
    scale, mean = torch.std_mean(x, (0, 2, 3), keepdim=True)
    x, x_test = (x - mean) / scale, (x_test - mean) / scale
    noise = torch.distributions.Laplace(0, 2 / EPSILON).sample((len(y), CLASSES))
    likelihood = EPSILON * (functional.one_hot(y, CLASSES) + noise.to(DEVICE)).clip(
        0, 1
    )

    model = FastCNN(x.shape[1]).to(DEVICE, memory_format=torch.channels_last)
    optimizers, steps = _optimizers(model), max(1, len(x) // BATCH)
    schedules = [
        torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, epochs * steps)
        for optimizer in optimizers
    ]
    for _ in range(epochs):
        order = torch.randperm(len(x), device=DEVICE)
        for rows in order[: steps * BATCH].reshape(steps, -1):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE != "cpu"):
                logits = model(_augmented(x[rows])).float()
            target = (logits.detach() + likelihood[rows]).softmax(-1)
            loss = functional.cross_entropy(logits, target)
            loss.backward()
            for stepper in (*optimizers, *schedules):
                stepper.step()
            model.zero_grad()

    model.eval()
    with torch.no_grad():
        logits = [model(part) + model(part.flip(3)) for part in x_test.split(1000)]
    return (torch.cat(logits).argmax(-1) == y_test).float().mean().item()
