"""The features of a data set: `Schema`, its stored forms, and inference."""
