"""Trials that are timed on another device."""
