"""Attention over one block of queries and keys, on each kind of device."""
