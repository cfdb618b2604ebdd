"""The command-line trainer. It uses the library around it, and nothing there imports it."""
