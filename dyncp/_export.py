"""The part of `dyncp export` that needs torch. The command starts it with its options as JSON."""

import json
import logging
import sys

from scheduler_service.cli import exit_status

from ._loading import load


def _export() -> int:
    exporting = load("trainer.app.exporting")
    logging.basicConfig(format="%(message)s")
    logging.getLogger(exporting.__name__.removesuffix(".app.exporting")).setLevel(logging.INFO)
    exporting.export_checkpoint(**json.loads(sys.argv[1]))
    return 0


if __name__ == "__main__":
    sys.exit(exit_status("export", _export))
