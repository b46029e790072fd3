"""The errors that KilnRT raises."""


class Error(Exception):
    """The base of KilnRT's errors."""


class UnsupportedError(Error):
    """The model needs something that KilnRT cannot do exactly."""


class ExportError(UnsupportedError, RuntimeError):
    """PyTorch cannot trace the model. `original` is PyTorch's own exception."""

    original: Exception


class InputError(Error):
    """A call's arguments do not fit the engine. The engine stays usable."""


class FormatError(Error):
    """A file is damaged, or is not what it was taken for."""


class FallbackWarning(UserWarning):
    """Part of the model runs in PyTorch."""
