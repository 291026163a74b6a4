"""Running a layer on a workload: timing it, watching its values, and reporting both."""
