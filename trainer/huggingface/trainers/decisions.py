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
    """The part of a trainer that, between steps, has all ranks do what any one was asked to."""

    _signal_listener: Any = None  # the original's handler of SIGTERM, under `enable_jit_checkpoint`
    _is_signalled = False  # whether SIGTERM has reached any rank

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._is_signalled = False
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, JITCheckpointCallback):
                self._signal_listener = callback.jit_manager
                vars(callback).update(dict.fromkeys(_SIGNAL_EVENTS, _do_nothing))
        return super().train(*args, **kwargs)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        is_due = self._share_flags()
        if self._is_signalled:
            self.control.should_evaluate = False  # the time that is left is for the checkpoint
        super()._maybe_log_save_evaluate(*args, **kwargs)
        if is_due:  # logging, evaluating and saving run callbacks, which may have asked for more
            self._share_flags()
        if self._is_signalled:
            self.control.should_training_stop = True
            self._save_new_steps()

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        metrics = super()._evaluate(*args, **kwargs)
        self._share_flags()  # the original reads `should_save` next
        return metrics

    def _share_flags(self) -> bool:
        """Sets each flag of `TrainerControl` that any rank has set, and returns whether any is."""
        listener = self._signal_listener
        has_signal = listener is not None and listener.is_checkpoint_requested
        own = [has_signal, *(getattr(self.control, name) for name in _DECISIONS)]
        flags = torch.tensor([int(bool(flag)) for flag in own])
        self._agreement.all_reduce(flags)
        is_signalled, *decisions = flags.bool().tolist()
        vars(self.control).update(zip(_DECISIONS, decisions, strict=True))
        self._is_signalled |= is_signalled
        if has_signal:
            listener.is_checkpoint_requested = False
        return any(decisions)


def _do_nothing(*args: object, **kwargs: object) -> None:
    pass
