"""Readers of problem files, solution files and benchmarks."""
