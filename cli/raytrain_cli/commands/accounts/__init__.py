"""Commands about users and signing in."""
