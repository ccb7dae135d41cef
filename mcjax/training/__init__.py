"""Running an algorithm on an environment, and reporting what it learned."""
