"""Makes all ranks log, evaluate, save and stop together, also if only one of them was asked to.

Each of those is collective. So a callback that reads its own rank's clock, or a signal that reaches
the ranks at different moments, would leave the original's ranks waiting for each other.
"""

from __future__ import annotations

from typing import Any

import torch
from transformers.trainer_jit_checkpoint import JITCheckpointCallback

from .checkpoints import SafeCheckpoints

_DECISIONS = (
    *("should_log", "should_evaluate", "should_save"),
    *("should_epoch_stop", "should_training_stop"),
)
# The events at which `enable_jit_checkpoint` would save on each rank by itself.
_SIGNAL_EVENTS = ("on_step_begin", "on_pre_optimizer_step", "on_step_end", "on_epoch_end")


class SharedDecisions(SafeCheckpoints):
    """The part of our `Trainer` in which the ranks vote, between steps. One vote is enough."""

    _signal_listener: Any = None  # with `enable_jit_checkpoint`, the original's manager
    _is_signalled = False  # on any rank

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._is_signalled = False
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, JITCheckpointCallback):
                self._signal_listener = callback.jit_manager
                vars(callback).update(dict.fromkeys(_SIGNAL_EVENTS, _do_nothing))
        return super().train(*args, **kwargs)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        is_due = self._vote()
        if self._is_signalled:
            self.control.should_evaluate = False  # the time that is left is for the checkpoint
        super()._maybe_log_save_evaluate(*args, **kwargs)
        if is_due:  # callbacks have run since the vote
            self._vote()
        if self._is_signalled:
            self.control.should_training_stop = True
            self._save_new_steps()

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        metrics = super()._evaluate(*args, **kwargs)
        self._vote()  # the original reads `should_save` next
        return metrics

    def _vote(self) -> bool:
        """Gives every rank each decision that any has taken, and says whether there is one."""
        listener = self._signal_listener
        heard = listener is not None and listener.is_checkpoint_requested
        own = [heard, *(getattr(self.control, name) for name in _DECISIONS)]
        votes = torch.tensor([int(bool(vote)) for vote in own])
        self._agreement.all_reduce(votes)
        is_signalled, *decisions = votes.bool().tolist()
        vars(self.control).update(zip(_DECISIONS, decisions, strict=True))
        self._is_signalled |= is_signalled
        if heard:
            listener.is_checkpoint_requested = False
        return any(decisions)


def _do_nothing(*args: object, **kwargs: object) -> None:
    pass
