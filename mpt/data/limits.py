"""The limits on data files. They are far above what real data needs, and keep a small file from taking all memory."""

MAX_ROW_CHARACTERS = 64 << 20
MAX_DOCUMENT_CHARACTERS = 256 << 20
"""Of a `.json` file that is one object, and so cannot be read in pieces."""
MAX_DEPTH = 100
"""Copying, hashing and rendering a value all recurse, and Python allows 1,000 calls."""
MAX_COLUMNS = 4096
"""Every row has a cell in every column, so rows that each bring a new name would take quadratic memory."""
MAX_BLANK_LINES = 1_000_000
"""In a file that is 99% blank lines. A small gzip can hold a billion."""
MAX_EXPANSION = 1000
"""How many times its own size a Parquet file may unpack to, once that is more than `MAX_DOCUMENT_CHARACTERS`."""

ROW_TOO_LARGE = f"the row is larger than {MAX_ROW_CHARACTERS >> 20} MiB, the limit for one row. Split or remove it"
TOO_DEEP = f"lists and objects are nested more than {MAX_DEPTH} deep"
TOO_WIDE = f"there are more than {MAX_COLUMNS:,} columns. Remove those that are not needed, or nest them in one"
