"""The REST API, the job queue and the workers."""

VERSION = "0.1.0"
