"""The locks are shared with `dyncp prepare`, and so live in the service's package."""

from scheduler_service.output_locks import OutputLocks as OutputLocks
