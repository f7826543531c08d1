"""Aneurysm detection in one scan: candidates, screening and localization."""
