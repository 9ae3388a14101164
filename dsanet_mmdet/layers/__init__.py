"""The papers' mathematics in plain PyTorch.

Shapes use the same letters everywhere: B images, C channels, H × W = N positions, A anchors, K classes.
"""
