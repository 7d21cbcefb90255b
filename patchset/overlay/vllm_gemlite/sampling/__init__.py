"""A request's constraints are kept or refused, and none ends or stalls the engine."""
