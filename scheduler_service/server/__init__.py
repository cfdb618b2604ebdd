"""The service behind `dyncp serve`.

All its state lives on one event loop and needs no lock. Work that takes time or memory runs
in worker processes, which return values and can be killed.
"""
