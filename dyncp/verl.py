"""verl's plugin. Importing it puts dynamic CP into verl's FSDP2 engines."""

from ._loading import load

load("trainer.verl.engine").register()
