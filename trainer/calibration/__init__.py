"""Keeps a job's cost constants true: a profile at start-up, then revisions while it runs."""
