"""`python -m dyncp.demo`: the whole path on one machine, with nothing to download."""
