class Unsupported(NotImplementedError):
    """Something of DeepSpeed's that zerort lacks."""

    def __init__(self, what: str) -> None:
        super().__init__(f"zerort stands in for DeepSpeed here, and does not support {what}")


class UnsupportedName(Unsupported, AttributeError):
    """Also an AttributeError, so that hasattr() says no."""


class UnsupportedModule(ImportError):
    def __init__(self, name: str) -> None:
        super().__init__(str(Unsupported(name)))
