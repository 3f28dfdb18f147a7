"""The `simdrt` command: parsing and printing only."""
