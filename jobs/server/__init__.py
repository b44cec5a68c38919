"""`serve`: one light process that speaks HTTP, in front of workers that hold the model.

A bundle holds the GIL while it runs. So the front imports no torch, and goes on answering health
checks, refusing overload and replacing workers whatever they are doing.

serve, app, openapi, metrics    the front: its life, its endpoints, and what they publish
pool, watching                  its workers, and the new models and lakes that they take up
scratch                         its temporary folder
messages                        what passes between the two sides
worker, answers                 a worker: its life, and what it replies
"""
