"""Solving problems under the guidance of a judge."""
