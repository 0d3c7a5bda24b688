"""The tools for any backend. None of them imports torch or the server."""
