"""Brings the files that earlier releases saved up to today's formats."""
