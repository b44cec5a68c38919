"""Export, and the scoring of raw requests and of shards.

requests   raw fields -> canonical rows, by the pipeline's mapping
lake       timelines, tables and item statistics, from the lake
timeline   a user's units, and newer rows -> the history
target     the candidates -> the unit that follows it
encoder    those -> a packed batch, by the pipeline's features and gather
scorer     the batch -> probabilities
"""
