"""`torchrun --nproc-per-node N -m dyncp.check`"""

from ._loading import load

if __name__ == "__main__":
    load("trainer.check.__main__").main()
