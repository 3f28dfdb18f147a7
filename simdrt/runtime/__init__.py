"""Runs kernels: compiles and caches them, lists them in a plan, and shares it among threads."""
