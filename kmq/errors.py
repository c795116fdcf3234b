"""The exception hierarchy. Each message is one line that names the cause."""


class KmqError(Exception):
    """Base class of all errors that kmq raises deliberately."""


class OptionError(KmqError, ValueError):
    """An option is out of range, or conflicts with another."""


class ReadError(KmqError, ValueError):
    """The input is corrupt, too large, or in an unsupported format."""


class MultiFrameError(ReadError):
    """The input has several pages or frames, of which kmq would keep only the first."""


class AnimationError(MultiFrameError):
    """The input is a supported animation, but a still image is required."""

    def __init__(self, message: str = "the image is an animation, not a still") -> None:
        super().__init__(message)


class WriteError(KmqError):
    """The result cannot be written in the requested format or to the requested path."""


class UnmetError(KmqError):
    """No result meets the quality or size limit."""

    def __init__(self, cause: str, hint: str = "", quality: float = 100) -> None:
        """`hint` suggests options that would succeed, and `quality` is their resulting score."""
        super().__init__(f"{cause}; {hint}" if hint else cause)
        self.cause, self.quality = cause, quality


class QualityError(UnmetError):
    """The best result is below the minimum quality."""

    best_bytes = 0  # file size of that result


def describe_error(error: BaseException) -> str:
    """Format `error` as one line, without the file name, which the report already has."""
    if isinstance(error, MemoryError):
        return "not enough memory"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror[0].lower() + error.strerror[1:]
    return " ".join(str(error).split()) or type(error).__name__


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise OptionError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
