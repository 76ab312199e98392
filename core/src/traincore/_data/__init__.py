"""Iterating loaders so that a pass can be taken up again at any batch."""
