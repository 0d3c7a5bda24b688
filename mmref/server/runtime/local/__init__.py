"""Workers as child processes of one host, which needs no other service."""
