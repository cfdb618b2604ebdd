"""Plans training iterations from sequence lengths, and serves the plans. Never imports torch."""
