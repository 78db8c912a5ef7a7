"""Importers: model files in, graphs out."""
