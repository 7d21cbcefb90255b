"""What a transaction did: typed records, and the text that is made of them."""
