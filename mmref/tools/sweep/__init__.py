"""Start each layout, check its answers, find its goodput, and say which to run."""
