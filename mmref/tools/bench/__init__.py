"""`mmref bench`: one seeded workload, timed on any OpenAI-compatible endpoint."""
