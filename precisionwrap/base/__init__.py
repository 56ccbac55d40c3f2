"""What every layer needs: torch's private names, module trees, containers and the ranks."""
