"""The front door: `fit`, `load` and `compare` read, plan, run and save."""
