"""Programs x queries -> scores, through the store, with their cost."""
