"""What people read: a summary in the terminal, and one HTML file that needs no script and no network."""
