"""Each kind of feature, with its checks, parsing and decoding. `kinds.py` lists them."""
