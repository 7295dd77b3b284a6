"""The two ways in which the program says no."""


class Refused(ValueError):
    """No work was done, because of a setting, an environment or a file. The message names the cause and the fix."""

    __module__ = "troupe"


class Failed(RuntimeError):
    """A run or an evaluation ended in an error. A run's folder keeps what had been trained."""

    __module__ = "troupe"
