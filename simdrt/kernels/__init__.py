"""The kernels. A file holds one's arguments, its native code, and what makes its task."""
