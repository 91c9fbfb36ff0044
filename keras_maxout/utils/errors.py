"""Formatting of error messages."""

import reprlib

_MAX_SUMMARY_LENGTH = 400


def format_received(**arguments: object) -> str:
    """Returns `"Received: name=value, ..."`, with long values abbreviated."""
    formatted_arguments = [
        f"{name}={reprlib.repr(value)}" for name, value in arguments.items()
    ]
    return "Received: " + ", ".join(formatted_arguments)


def get_root_cause(error: BaseException) -> BaseException:
    """Returns the first exception in the chain that led to `error`."""
    while error.__context__:
        error = error.__context__
    return error


def summarize_error(error: BaseException | str) -> str:
    """Returns the message of a library's error as one line of bounded length."""
    message = " ".join(str(error).split())
    if not message:
        message = type(error).__name__
    if len(message) <= _MAX_SUMMARY_LENGTH:
        return message
    half_length = _MAX_SUMMARY_LENGTH // 2
    return f"{message[:half_length]} ... {message[-half_length:]}"
