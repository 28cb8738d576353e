"""The parts of `experts.py`. Each `with_*.py` calls one library, through its `contenders`."""
