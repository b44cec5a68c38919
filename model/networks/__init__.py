"""The ranking networks and the parts that they share."""
