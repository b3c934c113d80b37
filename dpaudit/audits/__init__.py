"""One module for each question. Audits return frozen records and never print."""
