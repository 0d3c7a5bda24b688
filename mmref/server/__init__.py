"""The server. In the order of a request: frontend, runtime, worker, encoder and engine."""
