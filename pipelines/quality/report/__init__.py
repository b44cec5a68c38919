"""Quality reports: HTML pages that hold their own charts and load nothing."""
