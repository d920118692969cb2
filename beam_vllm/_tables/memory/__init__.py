"""What a job keeps beside its output, and what a later run does with that."""
