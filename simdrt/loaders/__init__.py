"""From a name or a path to a checkpoint and its tokenizer."""
