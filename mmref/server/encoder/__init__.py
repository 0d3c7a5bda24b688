"""The encode stage: each distinct item is encoded once, and remembered while there is room."""
