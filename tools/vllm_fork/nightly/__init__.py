"""Follow upstream each night: one step tries the new release, and another reports on it."""
