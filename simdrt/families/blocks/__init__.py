"""What families share: the parts of a pass, and the translation of Hugging Face's files."""
