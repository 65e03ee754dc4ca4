"""Cuts a program that is split along one axis over several ranks, wherever they must exchange results."""
