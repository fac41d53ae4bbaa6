"""The parts of quality_beside_peers.py."""
