"""PATE, Private Aggregation of Teacher Ensembles (Papernot et al., 2017).

Teachers trained on disjoint shards vote, and a student learns from their noisy answers.
"""
