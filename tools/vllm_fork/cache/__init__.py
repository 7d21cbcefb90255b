"""What the cache holds, and the removal of what has long gone unused."""
