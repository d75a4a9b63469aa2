"""The ways to clip, each whole in one file or folder."""
