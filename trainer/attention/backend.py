"""What `attention` needs from an implementation."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from torch import Tensor

if TYPE_CHECKING:
    from .layout import PackLayout


class Backend(Protocol):
    """An implementation of attention. `select_backend` returns one, and `PackLayout` takes it."""

    @property
    def name(self) -> str:
        """Either "torch" or "te"."""

    @property
    def reason(self) -> str:
        """Why this backend was chosen."""

    def _prepare(self, layout: PackLayout) -> object:
        """Make what `_attend` will read from `layout._prepared`, so that no layer has to."""

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, layout: PackLayout, scale: float) -> Tensor:
        """`attention` on checked, contiguous tensors of one dtype."""
