"""The parts of `peers.py`. Each `with_*.py` calls one library, through its `product`."""
