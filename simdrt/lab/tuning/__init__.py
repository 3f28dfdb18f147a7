"""Finding this machine's best settings: `tune`."""
