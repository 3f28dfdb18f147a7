"""All that depends on the operating system, for Linux, macOS and Windows."""
