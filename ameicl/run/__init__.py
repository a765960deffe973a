"""A valuation from start to finish, and the folder that it leaves."""
