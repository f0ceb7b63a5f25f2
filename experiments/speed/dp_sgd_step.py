"""Times a step of DP-SGD on the small CNN against Opacus (the extra `peers`)."""

import statistics
import time

import jax
import numpy as np
import opacus
import optax
import torch
from torch import nn

import labeldp_jax as ldp
from experiments import recording

ROWS, BATCH = 8192, 1024
X, Y = np.random.default_rng(0).random((ROWS, 28, 28), np.float32), np.arange(ROWS) % 10


def ours():
    loss = optax.softmax_cross_entropy_with_integer_labels
    trainer = ldp.training.Trainer(
        ldp.models.CNN(10, dropout=0.0), optax.sgd(0.1), loss
    )
    event = ldp.accounting.SampledGaussianEvent(1.0, BATCH / ROWS, False)
    stepper, data = (
        ldp.methods.DpSgd(trainer, event, 1.0, BATCH),
        jax.device_put((X, Y)),
    )
    state = trainer.init(jax.random.key(0), X[:2])
    while True:
        state = jax.block_until_ready(stepper.step(ldp.secret_key(), state, *data))
        yield


def theirs(mode: str, microbatch: int):
    """Its noise is not from a secure generator, and its batches have one size: both favour it."""
    blocks = [
        (nn.Conv2d(a, b, 3, padding=1), nn.MaxPool2d(2), nn.ReLU())
        for a, b in ((1, 16), (16, 32))
    ]
    model = nn.Sequential(
        *blocks[0],
        *blocks[1],
        nn.Flatten(),
        nn.Linear(1568, 64),
        nn.ReLU(),
        nn.Linear(64, 10),
    )
    x, y, loss = torch.tensor(X[:, None]), torch.tensor(Y), nn.CrossEntropyLoss()
    model, optimizer, *rest = opacus.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        data_loader=torch.utils.data.DataLoader(
            torch.utils.data.TensorDataset(x, y), BATCH
        ),
        criterion=loss,
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        poisson_sampling=False,
        grad_sample_mode=mode,
    )
    loss = rest[0] if mode == "ghost" else loss
    while True:
        for index, rows in enumerate(torch.randperm(ROWS)[:BATCH].split(microbatch), 1):
            optimizer.signal_skip_step(index * microbatch < BATCH)
            loss(model(x[rows]), y[rows]).backward()
            optimizer.step()
            optimizer.zero_grad()
        yield


def main() -> None:
    options = recording.begin(recording.parser(__doc__))
    runs = {"labeldp_jax": ours()} | {
        f"Opacus, {mode}, microbatch {size}": theirs(mode, size)
        for mode in ("hooks", "ghost")
        for size in (64, 256)
    }
    times = {name: [] for name in runs}
    for _ in range(8):  # In turn, so that all see the same machine.
        for name, run in runs.items():
            start = time.perf_counter()
            next(run)
            times[name].append(time.perf_counter() - start)
    rows = [
        {
            "Library": name,
            f"ms for {BATCH:,} rows": f"{1000 * statistics.median(seconds[1:]):.0f}",
        }
        for name, seconds in times.items()
    ]
    recording.publish(options, "dp-sgd", recording.markdown(rows))


if __name__ == "__main__":
    main()
