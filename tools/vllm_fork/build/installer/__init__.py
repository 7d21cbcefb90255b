"""Change installed distributions in place. Every delta carries a copy of this package.

So it uses only the standard library and relative imports, and runs on Python 3.10.
"""
