"""`fusewright build`: folders that run with no Python and no compiler."""
