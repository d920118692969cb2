"""The ways in from Beam: the model handlers and Generate."""
