"""What ranks and operators call."""

from scheduler_service.client.flags import add_client_arguments
from scheduler_service.client.scheduler import SchedulerClient

__all__ = ["SchedulerClient", "add_client_arguments"]
