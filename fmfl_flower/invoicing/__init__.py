"""Invoices and credit notes from a run's books, and their lines for an accounting system."""
