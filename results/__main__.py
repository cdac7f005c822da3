"""Regenerates the tables of the documentation."""

from results.tables import PAGES, update_tables

for page in PAGES:
    page.write_text(update_tables(page.read_text("utf-8")), "utf-8")
