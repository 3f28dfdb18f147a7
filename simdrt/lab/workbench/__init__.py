"""Your own kernels: in a model, against each other, and as instructions."""
