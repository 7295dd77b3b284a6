"""What runs in the Python processes that troupe starts. It is built into the program, so they need no package."""


def __getattr__(name: str) -> object:
    """Lets a config name the wrapper `troupe:Atari`."""
    if name == "Atari":
        from .atari import Atari

        return Atari
    raise AttributeError(f"troupe has no wrapper {name!r}")
