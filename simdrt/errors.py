"""The one exception type of simdrt's own."""


class SimdrtError(Exception):
    """A file, a model or this machine cannot be used. The message says why."""


class NotEnoughMemory(SimdrtError):
    """The machine's fault and not the input's, so another try may work."""
