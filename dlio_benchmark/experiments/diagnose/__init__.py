"""`dlio diagnose`: experiments that find what limits the rate. `search.py` chooses them."""
