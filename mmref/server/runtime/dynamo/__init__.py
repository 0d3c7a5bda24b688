"""The same worker as in `mmref serve`, with Dynamo's frontend, discovery and request plane around it.

The worker that prefills registers the model, and takes each request through the others as a local frontend would.
"""
