"""Running the real engines on a CPU, for the records that the site shows."""
