"""The time that `auto`'s model of Adult takes to start and to predict, in a new process."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import labeldp_jax as ldp
from experiments import recording
from experiments.accuracy import tasks
from experiments.speed.commands import measure

SERVER = """
import json, time
start = time.perf_counter()
import labeldp_jax as ldp
result, times = ldp.load("run"), []
for row in json.load(open("rows.json")):
    result.predict_proba(row)
    times.append(time.perf_counter() - start)
    start = time.perf_counter()
print(json.dumps(times))
"""


def main() -> None:
    options = recording.begin(recording.parser(__doc__))
    x, y, about = tasks.load("adult")
    with tempfile.TemporaryDirectory() as scratch:
        ldp.fit(x, y, epsilon=1, out=Path(scratch, "run"), **about)
        Path(scratch, "rows.json").write_text(x[:1000].to_json(orient="records"))
        output, *_ = measure([sys.executable, "-c", SERVER], Path(scratch))
    first, *later = json.loads(output)
    median, slow = 1000 * np.quantile(later, [0.5, 0.99])
    row = {
        "First prediction, with all imports": f"{first:.1f} s",
        "One row, median": f"{median:.2f} ms",
        "One row, 99th percentile": f"{slow:.2f} ms",
    }
    recording.publish(options, "serving", recording.markdown([row]))


if __name__ == "__main__":
    main()
