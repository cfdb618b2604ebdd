"""`python -m dyncp.demo`"""

from ._loading import load

if __name__ == "__main__":
    load("trainer.demo.__main__").main()
