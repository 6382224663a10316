"""The ways to move bytes between ranks. `base.py` says what each must do."""
