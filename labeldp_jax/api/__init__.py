"""The front door: `fit`, `load`, `compare` and `evaluate` read, plan, run and save."""
