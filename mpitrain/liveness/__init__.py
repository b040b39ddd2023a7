"""Notices a rank that has died or is stuck."""
