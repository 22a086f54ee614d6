"""What the clients, `Local` and the services share, apart from any transport."""
