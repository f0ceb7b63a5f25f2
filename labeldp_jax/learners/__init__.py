"""Fits a predictor to public features and a release. Nothing here can reach a true label."""
