"""A small movie database whose only data source is a memcached client."""
