"""The training service: uploads, a queue of jobs, and a process for each."""
