"""Tasks: problems, an answer checker and, where known, gold steps."""
