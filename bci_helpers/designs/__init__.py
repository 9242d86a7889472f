"""Designs: each turns a study into scores, and can be held against its chapter."""
