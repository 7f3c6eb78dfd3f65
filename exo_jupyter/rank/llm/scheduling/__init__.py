"""Decides what runs, and with which memory. It is pure: nothing here sees a clock, a socket or an engine."""
