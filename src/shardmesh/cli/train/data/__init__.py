"""From a user's file to token ids on disk, in memory that does not grow with the file.

    --data   files (records)  ->  rows (checked)  ->  chat, encoding (tokens)  ->  packing  ->  cache
    --text   text (pieces, tokens)  ->  cache

`sharing` does that once on each host, and `order` says which sequences a step takes.
"""
