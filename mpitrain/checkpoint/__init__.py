"""Checkpoints: their form on disk (`store`), and how ranks save and restore them together."""
