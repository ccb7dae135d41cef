"""Off-policy evaluation: a policy's value from logged episodes, with an interval and a verdict."""
