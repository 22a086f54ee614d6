"""What the two services share: the port, access, logs, metrics, and a clean start and stop."""
