"""Private: the hosts' own counters, which show whether a figure's bytes really moved. See docs/trust.md."""
