"""Where the time goes, and what fusion saves: `profile` and `fusion`."""
