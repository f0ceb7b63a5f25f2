"""Empirical defences of membership, to compare with. They carry no guarantee."""
