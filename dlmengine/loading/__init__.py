"""From a name or a folder to a backbone, its recipe and its tokenizer."""
