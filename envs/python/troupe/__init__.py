"""The Python side of troupe's Gymnasium host. Its source is embedded in the binary."""


def __getattr__(name: str) -> object:
    """Lets a config name the wrapper `troupe:Atari`."""
    if name == "Atari":
        from troupe.atari import Atari

        return Atari
    raise AttributeError(f"troupe has no wrapper {name!r}")
