"""Convolutions by Winograd's minimal filtering, which spares multiplications."""
