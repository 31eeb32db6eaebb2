"""Interpreters, environments and processes: everything between a job and its running ranks."""
