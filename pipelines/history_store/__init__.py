"""Users' histories for live requests: the lake's units and the events since, under one key each.

key_values    what a store must do; `sqlite_store` and `redis_store` do it
entries       what a key holds, and how it is changed when several processes write
state         how far the store is loaded, and what a load must do
loading       the lake -> entries, a night at a time
routing       events -> the entries of their users, devices and requests
table_rows    rows of item and user tables that are newer than the lake
retention     which rows an entry keeps
folding       an entry's units and rows -> the encoded history
live          all of that behind the two calls that a server makes
"""
