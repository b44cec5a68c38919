"""The networks that UniCon is compared with. They read a timeline as sequences of events."""
