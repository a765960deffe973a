"""A valuation from start to finish, its folder, and what uses the folder."""
