"""From labelled text to a pack, in stages that a run folder keeps."""
