"""Figures of runs and tunings, and the page that gathers them."""
