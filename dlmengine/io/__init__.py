"""Files, the hub, tables, progress, and the resumable log."""
