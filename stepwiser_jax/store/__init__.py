"""Run directories: their files, folders, leases and pins."""
