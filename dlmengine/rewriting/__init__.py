"""Changing a finished text in place."""
