"""The service behind `dyncp serve`.

All its state lives on one event loop and needs no lock. Work that takes time runs in threads,
which return values and touch none of that state.
"""
