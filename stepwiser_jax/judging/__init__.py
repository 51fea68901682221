"""Judges of reasoning steps."""
