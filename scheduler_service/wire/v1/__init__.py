"""Made from protos/dyncp/v1 by scripts/generate_stubs.sh. Do not edit."""
