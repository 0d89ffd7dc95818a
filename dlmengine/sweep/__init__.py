"""Steering methods compared across strengths."""
