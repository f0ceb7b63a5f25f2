"""Times PATE's data-dependent accounting and its release, on synthetic votes."""

import statistics
import time

import numpy as np

import labeldp_jax as ldp

RULE = ldp.mechanisms.ConfidentGNMax(threshold=200, sigma1=150, sigma2=40)


ACCOUNT = ldp.account  # Imported before the clock starts.


def seconds(votes: np.ndarray, answered: np.ndarray) -> float:
    start = time.perf_counter()
    analysis = ACCOUNT(votes, RULE, delta=1e-5, answered=answered)
    analysis.smooth_sensitivity(order=14, beta=0.4 / 14)
    return time.perf_counter() - start


def main() -> None:
    rng = np.random.default_rng(0)
    for queries in (640, 25_000):
        shares = rng.dirichlet([4] + [0.1] * 9, queries)
        votes = rng.multinomial(250, shares)
        # Every query is answered, which is the slowest case.
        times = [seconds(votes, np.ones(queries)) for _ in range(3)]
        print(
            f"{queries} queries: first {times[0]:.2f} s, median {statistics.median(times):.2f} s"
        )


if __name__ == "__main__":
    main()
