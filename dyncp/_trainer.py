"""Our `trainer` package under a second name, for a project in which the first is taken."""

from pathlib import Path

__path__ = [str(Path(__file__).parent.resolve().parent / "trainer")]
