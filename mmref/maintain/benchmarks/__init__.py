"""`make bench`: starts vLLM and mmref in turn, and saves the figures that the site shows."""
