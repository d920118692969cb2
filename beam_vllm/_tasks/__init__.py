"""A request becomes an HTTP body, and a reply becomes a result."""
