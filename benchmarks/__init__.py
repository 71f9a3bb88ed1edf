"""Speed and memory targets, as ratios within one run. See docs/performance.md."""
