"""Products and attention, with every platform's kernels and workarounds."""
