"""The books: signed, hash-chained entries in SQLite, and the means to check them."""
