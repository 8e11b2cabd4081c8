"""Alert state: drift and silence detection, grouping by cohort, and alert text."""
