import sys

from labeldp_jax.app.progress import ConsoleProgress


def test_a_log_gets_the_time_left_once_a_minute(capsys):
    times = iter([0, *range(30, 500, 20)])  # The first step compiles for 30 seconds.
    with ConsoleProgress(True, clock=times.__next__).bar("training", 20, 10) as advance:
        for _ in range(6):
            advance()
    assert capsys.readouterr().err.splitlines() == [
        "training: 65%, about 3 min left",
        "training: 80%, about 2 min left",
    ]


def test_a_log_gets_an_epoch_once_a_minute(capsys):
    progress = ConsoleProgress(True, clock=iter(range(0, 500, 25)).__next__)
    for epoch in range(1, 9):
        progress.status(f"epoch {epoch}")
    assert capsys.readouterr().err.splitlines() == ["epoch 1", "epoch 4", "epoch 7"]


def test_a_terminal_shows_the_latest_epoch_beside_the_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    progress = ConsoleProgress(True)
    with progress.bar("training", 2):
        progress.status("epoch 1")
        progress.status("epoch [b]2")
    shown = capsys.readouterr().err
    assert "epoch [b]2" in shown and "epoch 1\n" not in shown
