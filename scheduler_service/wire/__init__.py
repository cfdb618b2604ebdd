"""What the client and the server share: stubs, conversions, limits and channel options."""
