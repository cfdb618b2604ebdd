import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # or TRL reports every trainer that it builds
