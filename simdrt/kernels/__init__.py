"""The kernels. Each file holds one's arguments, its native code, and a function that makes its task."""
