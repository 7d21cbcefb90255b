"""A three-way merge of Python source by its syntax, for conflicts that have one right answer."""
