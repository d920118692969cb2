"""What the cells of a table hold: their types, and what a person means by them."""
