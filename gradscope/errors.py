"""The one error that gradscope raises on purpose."""


class GradscopeError(Exception):
    """Bad input or a bad environment. The message names the cause, and is shown without a traceback."""

    def __init__(self, message: str, exit_code: int = 2) -> None:
        super().__init__(message)
        self.exit_code = exit_code
