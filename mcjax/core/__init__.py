"""Pytrees, checks, policies, schedules and episodes: what every other layer stands on."""
