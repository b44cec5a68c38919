"""The contracts between the parts: config, tables, features, batches and errors. No I/O."""
