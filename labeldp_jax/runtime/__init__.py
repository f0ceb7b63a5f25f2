"""Several devices and several hosts, on JAX's own runtime."""
