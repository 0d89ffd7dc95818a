"""From requests to checked tasks, and between text and token ids."""
