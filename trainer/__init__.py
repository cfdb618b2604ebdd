"""Carries out plans on torchrun ranks."""
