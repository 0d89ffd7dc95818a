"""The pieces that the backbones are built from."""
