"""The networks that the UniCon paper compares with. They read the merged stream of events."""
