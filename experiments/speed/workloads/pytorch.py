"""PyTorch's side: tensors on the device, channels last, and fused AdamW."""

import torch
from torch import func, nn
from torch.nn import functional

from experiments.speed.workloads.work import CLASSES, DECAY, EPSILON, HIDDEN, RATE, Work

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cudnn.benchmark = True
torch.set_float32_matmul_precision("high" if DEVICE == "cuda" else "highest")


def cnn() -> nn.Module:
    layers = []
    for before, width in ((1, 16), (16, 32)):
        layers += [nn.Conv2d(before, width, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()]
    head = [nn.Linear(7 * 7 * 32, 64), nn.ReLU(), nn.Linear(64, CLASSES)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.3), *head)


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(784, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, CLASSES))


def _activation(width: int) -> nn.Module:
    return nn.Sequential(nn.BatchNorm2d(width), nn.LeakyReLU(0.1, inplace=True))


class _Block(nn.Module):
    def __init__(self, before: int, width: int, stride: int) -> None:
        super().__init__()
        self.activation = _activation(before)
        self.body = nn.Sequential(
            nn.Conv2d(before, width, 3, stride, 1, bias=False),
            _activation(width),
            nn.Conv2d(width, width, 3, 1, 1, bias=False),
        )
        self.shortcut = before != width and nn.Conv2d(
            before, width, 1, stride, bias=False
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        active = self.activation(x)
        return self.body(active) + (self.shortcut(active) if self.shortcut else x)


def wrn() -> nn.Module:
    blocks = []
    for before, width, stride in ((16, 64, 1), (64, 128, 2), (128, 256, 2)):
        blocks += [_Block(before, width, stride), _Block(width, width, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, CLASSES)]
    stem = nn.Conv2d(3, 16, 3, padding=1, bias=False)
    return nn.Sequential(stem, *blocks, _activation(256), *head)


def _data(work: Work) -> tuple[torch.Tensor, torch.Tensor]:
    x, y = (torch.tensor(array, device=DEVICE) for array in work.data())
    return x, y.long()


def _inputs(rows: torch.Tensor) -> torch.Tensor:
    """Images stay channels-last in memory."""
    return rows.movedim(-1, 1) if rows.ndim == 4 else rows


def _placed(model: nn.Module) -> nn.Module:
    return model.to(DEVICE, memory_format=torch.channels_last)


def _adamw(parameters) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, RATE, weight_decay=DECAY, fused=True)


def _descend(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def alibi(work: Work, build, form: str):
    (x, y), model = _data(work), _placed(build())
    noise = torch.distributions.Laplace(0, 2 / EPSILON).sample((len(y), CLASSES))
    noisy = functional.one_hot(y, CLASSES) + noise.to(DEVICE)
    likelihood, optimizer = EPSILON * noisy.clip(0, 1), _adamw(model.parameters())

    def loss(x, likelihood):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE != "cpu"):
            logits = model(x).float()
        return functional.cross_entropy(
            logits, (logits.detach() + likelihood).softmax(-1)
        )

    loss = torch.compile(loss) if form == "compile" else loss

    def run():
        for rows in torch.randperm(len(x), device=DEVICE).reshape(work.steps, -1):
            _descend(optimizer, loss(_inputs(x[rows]), likelihood[rows]))
        torch.get_device_module(DEVICE).synchronize()

    return run


def teachers(work: Work, build, form: str):
    (x, y), model = _data(work), _placed(build())
    starts = work.rows * torch.arange(work.members, device=DEVICE)[:, None]
    queries, size = _inputs(x[: work.queries]), (work.steps, work.members, work.batch)

    def loss(x, y):
        return functional.cross_entropy(model(x), y)

    loss = torch.compile(loss) if form == "compile" else loss

    def in_turn(batches):
        for own in batches.swapaxes(0, 1):
            model.train().apply(lambda m: getattr(m, "reset_parameters", int)())
            optimizer = _adamw(model.parameters())
            for rows in own:
                _descend(optimizer, loss(_inputs(x[rows]), y[rows]))
            with torch.no_grad():
                yield model.eval()(queries)[None]

    def together(batches):
        def call(parameters, x):
            return func.functional_call(model, parameters, x)

        # In chunks, as we do: they stay in the cache, which is faster than all at once.
        for own in batches.split(25 if DEVICE == "cpu" else work.members, 1):
            parameters, _ = func.stack_module_state(
                [build().to(DEVICE) for _ in own[0]]
            )
            optimizer = _adamw(parameters.values())
            forward = func.vmap(
                lambda p, x: call(p, _inputs(x)), randomness="different"
            )
            model.train()
            for rows in own:
                logits = forward(parameters, x[rows]).flatten(0, 1)
                mean = functional.cross_entropy(logits, y[rows].flatten())
                _descend(optimizer, len(rows) * mean)
            model.eval()
            with torch.no_grad():
                yield func.vmap(call, (0, None))(parameters, queries)

    def run():
        batches = starts + torch.randint(work.rows, size, device=DEVICE)
        logits = torch.cat([*(together if form == "vmap" else in_turn)(batches)])
        votes = functional.one_hot(logits.argmax(-1), CLASSES).sum(0)
        assert (votes.argmax(-1) == y[: work.queries]).float().mean() > 0.9

    return run


def prepare(name: str, work: Work, form: str):
    """Returns the function to time; `form` is "loop", "vmap" or "compile"."""
    build = {"cnn": cnn, "wrn": wrn, "mlp": mlp}[name.removesuffix("-teachers")]
    return (teachers if work.members > 1 else alibi)(work, build, form)
