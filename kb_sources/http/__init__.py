"""The HTTP client shared by all sources: rate limiting, retries, caching and secret redaction."""
