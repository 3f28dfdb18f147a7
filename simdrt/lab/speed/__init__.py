"""Tokens/s of simdrt beside other runtimes: `bench`."""
