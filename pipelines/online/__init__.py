"""From a request's rows to a batch, through the same joins and order of stages as a build.

request_reader   raw fields -> canonical rows, by the sources' own mapping
lake_view        timelines, tables and item statistics, from the lake
user_timeline    a user's stored units and newer rows -> the history
devices          links, and the units of a user's devices within that
target           the candidates -> the unit that follows it
encoder          those -> a packed batch, by the pipeline's features and gather
"""
