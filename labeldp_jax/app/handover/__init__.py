"""Randomizes a table's labels for another party, and reads such a table back for training."""
