"""The scheduler actor, and the parts with which it starts, follows and ends attempts."""
