"""Adapters for the patches of earlier releases, which call the overlay in other ways.

They are reached only through the tables in `_renamed.py`. Nothing else imports them.
"""
