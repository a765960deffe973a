"""`bench values`: whether a method's values repeat, and whether they mean something."""
