"""One question, from a row to its request, and from an answer to its columns."""
