"""Scores answered tables against right answers, and against each other. It starts no engine."""
