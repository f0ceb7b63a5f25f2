"""The workloads of `benchmark.py`: their data, our side and the peers' side."""
