"""What fxfuse does to a model's graphs."""
