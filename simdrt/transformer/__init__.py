"""A forward pass as a graph, its fusions, and the engine that runs it. It knows no family."""
