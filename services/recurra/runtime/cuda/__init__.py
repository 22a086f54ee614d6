"""Keeping recurrent state in device memory."""
