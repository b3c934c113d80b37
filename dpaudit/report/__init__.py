"""A result as a terminal table, JSON, Markdown, HTML, JUnit, CSV or plot."""
