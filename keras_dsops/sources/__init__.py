"""The ways to get a plan's records, behind one interface. Start at `base.py` and `choice.py`."""
