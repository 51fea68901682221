"""A judge behind HTTP: the server, its wire formats, and its client."""
