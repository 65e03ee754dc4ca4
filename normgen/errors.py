"""The exceptions that users see."""


class Error(Exception):
    """The base of every error that normgen raises."""


class SpecError(Error):
    """A `.norm` file is wrong or cannot be read."""


class CallError(Error):
    """The arguments of a call do not fit the op. Nothing was launched."""


class BadIndex(Error, IndexError):
    """A gather with no `else` met an index outside its axis."""


class DeviceError(Error):
    """The GPU, its driver or its compiler is missing or failed."""
