"""The loads of `dlio diagnose`: any hosts, for a set time, with all that can be seen of them."""
