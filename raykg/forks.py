"""Tells whether this process may use Ray."""

from raykg_actors.forks import ray_is_usable, ray_was_inherited

__all__ = ["ray_is_usable", "ray_was_inherited"]
