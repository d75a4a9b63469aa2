"""The one driver behind every norm clipper, with its rules, views and states."""
