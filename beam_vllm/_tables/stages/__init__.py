"""The stages that a plan is made of, one kind in each file."""
