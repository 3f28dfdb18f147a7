"""The Llama architecture, as a plan of kernels. Nothing here knows a file type."""
