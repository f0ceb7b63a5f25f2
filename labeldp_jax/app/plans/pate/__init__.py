"""The plans of PATE and PATE-FM."""
