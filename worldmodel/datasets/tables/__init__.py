"""Logs kept as tables: CSV, workbooks, MATLAB's files, Parquet and DataFrames."""
