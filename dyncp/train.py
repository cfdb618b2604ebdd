"""`torchrun --nproc-per-node N -m dyncp.train ...`"""

from ._loading import load

if __name__ == "__main__":
    load("trainer.__main__").main()
