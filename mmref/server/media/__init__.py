"""Getting the bytes of an image, video or sound, and decoding them. Nothing here knows about models."""
