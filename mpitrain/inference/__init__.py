"""Uses a trained model: scoring it, and generating text."""
