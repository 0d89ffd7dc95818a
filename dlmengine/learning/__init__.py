"""Poles from a few examples."""
