"""Centerline graphs, surface meshes and morphometry."""
