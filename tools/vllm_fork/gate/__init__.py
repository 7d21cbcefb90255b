"""Run upstream's tests and the fork's against a wheel, and record a verdict."""
