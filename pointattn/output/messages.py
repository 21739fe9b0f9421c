"""How an exception is put to the user."""


def describe_error(error: Exception, if_unexpected: str = "") -> str:
    """The cause in words. An error that bad input does not explain also gets its type, and then `if_unexpected`."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, MemoryError):
        return f"out of memory. {error}"
    if isinstance(error, ValueError | OSError | RuntimeError):
        return str(error)
    return f"{type(error).__name__}: {error}{if_unexpected}"
