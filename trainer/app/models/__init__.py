"""The models that the trainer runs, behind one small interface."""
