"""The one exception type of simdrt's own."""


class SimdrtError(Exception):
    """A file, a model or this machine cannot be used. The message says why."""


class Unavailable(SimdrtError):
    """The machine's fault and not the input's, so another try may work."""


class NotEnoughMemory(Unavailable):
    pass


OUT_OF_MEMORY = NotEnoughMemory, MemoryError  # ours, and NumPy's


def is_lack_of_memory(error: BaseException | None) -> bool:
    """Also where a template or a tokenizer has met it, and has been blamed."""
    return error is not None and (
        isinstance(error, OUT_OF_MEMORY) or is_lack_of_memory(error.__cause__)
    )
