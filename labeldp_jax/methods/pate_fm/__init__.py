"""PATE-FM: PATE whose teachers and student learn by FixMatch."""
