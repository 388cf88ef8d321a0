"""Readers and generators of posed, labelled images."""
