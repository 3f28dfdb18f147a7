"""Batch jobs: a file of requests in, a file of records out, on this machine or on a cluster."""
