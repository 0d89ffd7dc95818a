"""Scoring text. transformers and sklearn are imported only when a judge is first used."""
