"""Dynamic CP inside verl's FSDP2 engine. `dyncp.verl` is the module that verl loads."""
