"""Logs kept as tables: CSV, Parquet and DataFrames."""
