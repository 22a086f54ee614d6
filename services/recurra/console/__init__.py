"""The web console: one page, and a client of both services behind it."""
