"""What runs in the Python processes that troupe starts. It is built into the program, so they need no package."""


def __getattr__(name: str) -> object:
    """Lets a config name the wrapper `troupe:Atari`, and an algorithm import `troupe` where it is not installed."""
    from importlib import import_module

    if name == "Atari":
        return import_module(".atari", __name__).Atari
    if name in ("algorithms", "distributions", "ops"):
        return import_module(f"troupe.{name}")
    if name in ("Algorithm", "Step", "Value", "Observation", "Refused"):
        return getattr(import_module("troupe._algorithm"), name)
    raise AttributeError(f"troupe has no {name!r}")
