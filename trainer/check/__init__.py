"""Proves an installation: exact results, the rates of kernels and links, and a few real steps."""
