"""Pretrained networks: frozen encoders of images and text, and Llama models."""
