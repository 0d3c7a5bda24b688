"""`mmref verify`: probes that tell from outside whether an endpoint answers correctly."""
