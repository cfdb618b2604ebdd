"""Recurrent layers over a pack that a group shares: convolutions, and state passed along."""

from .stretch import Stretch

__all__ = ["Stretch"]
