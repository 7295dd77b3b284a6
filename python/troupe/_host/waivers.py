"""Refusals that the user can waive, each by its word in `allow`. `common/src/config/waivers.rs` lists the words."""

from __future__ import annotations

from collections.abc import Iterable

from .channel import Unusable, notice

# Runs that began under earlier rules go on as they began.
FIRST_STRICT_RULES = 3
_allowed: set[str] = set()
_rules = FIRST_STRICT_RULES


def begin(allowed: Iterable[str], rules: int) -> None:
    global _allowed, _rules
    _allowed, _rules = set(allowed), rules


def is_strict() -> bool:
    return _rules >= FIRST_STRICT_RULES


def refuse(word: str | None, cause: str, fix: str) -> None:
    """Returns only if the user has waived `word`, or if the run is a stored one that began without this refusal."""
    if word in _allowed:
        return
    if is_strict():
        raise Unusable(f"{cause}\n  fix: {fix}" + (f"; or accept it with --allow {word}" if word else ""))
    notice(f"{cause}. This stored run goes on as it began\n  fix: for a new run, {fix}")
