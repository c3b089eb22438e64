"""Clips of videos: which frames to take, the index that finds them, and their decoding."""
