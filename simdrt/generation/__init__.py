"""From logits to text: the model object, the loop, sampling and stop text."""
