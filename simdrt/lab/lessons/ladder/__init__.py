"""The kernel experiment: from N separate matvecs to one fused, a single cause at a time."""
