"""Implements `fit`, `load`, `compare` and `evaluate`, which read, plan, run and save."""
