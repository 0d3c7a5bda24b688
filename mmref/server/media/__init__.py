"""Getting the bytes of an image, video or audio file, and decoding them. Nothing here knows about models."""
