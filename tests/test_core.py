"""The core is used without the shell."""

import subprocess
import sys

PROGRAM = """
import sys
import jax, numpy as np, optax
import labeldp_jax as ldp

x = np.random.default_rng(0).normal(size=(200, 3)).astype("f4")
y, key = x.argmax(1), jax.random.key(0)
labels = ldp.PrivateLabels(y, ldp.secret_key())
ldp.methods.cluster_counts(key, labels, x, ldp.learners.linear(), epsilon=1, num_classes=3)
laplace = ldp.mechanisms.Laplace(epsilon=1, num_classes=3)
alibi = ldp.methods.alibi(ldp.models.Linear(3), optax.sgd(0.1), laplace)
alibi.step(alibi.init(key, ldp.secret_key(), x, y), x, np.arange(200))
print(*sys.modules)
"""
SHELL = ("app", "audit", "cli", "data", "pretrained", "storage")
OF_FILES = ("pyarrow", "pandas", "PIL", "huggingface_hub")


def test_it_loads_no_reader_table_library_or_file_store():
    loaded = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True).split()
    assert "labeldp_jax.methods.cluster_counts" in loaded
    assert not {*loaded} & {*OF_FILES, *(f"labeldp_jax.{name}" for name in SHELL)}
