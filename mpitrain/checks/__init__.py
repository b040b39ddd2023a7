"""Looks at a job or a run without training it."""
