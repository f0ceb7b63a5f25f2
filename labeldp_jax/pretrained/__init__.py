"""Frozen public networks that turn an image or a text into a vector."""
