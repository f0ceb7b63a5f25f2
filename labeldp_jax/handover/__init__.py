"""Hands a table with randomized labels to someone else, and reads it there."""
