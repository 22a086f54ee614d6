"""Tables of measurements in time, and their scaling."""
