"""The shared-prefix sampler."""
